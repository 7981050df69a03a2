/* An app in C: host FILE OFFSET LEN SAVE TEXT prints the reply to TEXT, through a memory warning
 * and a spell in the background, and saves. */

#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "ganglion_chat.h"

static void show(void *last, int kind, const char *text, size_t len) {
    fwrite(text, 1, len, kind == GANGLION_ERROR ? stderr : stdout);
    *(int *)last = kind;
}

int main(int count, char **arguments) {
    if (count != 6) return 2;
    int descriptor = open(arguments[1], O_RDONLY);
    uint64_t offset = strtoull(arguments[2], NULL, 10), len = strtoull(arguments[3], NULL, 10);
    GanglionChat *chat = ganglion_chat_open(descriptor, offset, len, 64 << 20, arguments[4]);
    close(descriptor);
    if (!chat) return 3;

    ganglion_chat_say(chat, arguments[5]);
    ganglion_chat_set_memory(chat, 32 << 20);
    ganglion_chat_enter_background(chat);
    ganglion_chat_enter_foreground(chat);
    int last = GANGLION_TEXT;
    while (last == GANGLION_TEXT) {
        usleep(2000);
        ganglion_chat_update(chat, show, &last);
    }

    ganglion_chat_enter_background(chat);
    ganglion_chat_close(chat);
    return last == GANGLION_FINISHED ? 0 : 1;
}
