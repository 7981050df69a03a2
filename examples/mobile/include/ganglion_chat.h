/* One conversation with a model that is read from flash.
 *
 * Make every call on the thread that opened the chat. None waits for the model, except
 * ganglion_chat_close. A null chat is ignored. */

#ifndef GANGLION_CHAT_H
#define GANGLION_CHAT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct GanglionChat GanglionChat;

enum {
    GANGLION_TEXT = 0,     /* More of the reply, in whole characters. */
    GANGLION_FINISHED = 1, /* The reply has ended. There is no text. */
    GANGLION_ERROR = 2,    /* An error message. */
};

/* The text is len bytes of UTF-8 without a terminator, and lasts until the listener returns. */
typedef void (*GanglionListener)(void *context, int kind, const char *text, size_t len);

/* Starts to load the pack stored in len bytes of an open file from offset, within budget bytes of
 * memory. The caller may close the descriptor once this returns. The conversation is restored from
 * the path file, if that exists, and is saved there.
 *
 * Returns null if the descriptor or the path is unusable. Other errors reach the listener. */
GanglionChat *ganglion_chat_open(int descriptor, uint64_t offset, uint64_t len, uint64_t budget,
                                 const char *file);

/* Adds the user's turn, in UTF-8, and asks for the reply. */
void ganglion_chat_say(GanglionChat *chat, const char *text);

/* Runs one frame, and tells the listener what has happened since the last. */
void ganglion_chat_update(GanglionChat *chat, GanglionListener listener, void *context);

/* Changes the budget, also in the middle of a reply. */
void ganglion_chat_set_memory(GanglionChat *chat, uint64_t budget);

/* Stops all work, frees the cached weights and saves. This needs no further frame. */
void ganglion_chat_enter_background(GanglionChat *chat);

/* Resumes any reply that was in progress. */
void ganglion_chat_enter_foreground(GanglionChat *chat);

/* Lets any save finish, joins the engine's threads and frees its memory. */
void ganglion_chat_close(GanglionChat *chat);

#ifdef __cplusplus
}
#endif

#endif
