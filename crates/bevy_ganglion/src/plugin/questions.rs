//! One-off work that needs no conversation: a question, a choice, embeddings, an inspection.
//!
//! Each is an entity for as long as it takes, as Bevy's screenshots are.

use std::{
    fmt, mem,
    sync::Arc,
    task::{Poll, ready},
};

use bevy_ecs::prelude::*;

use super::{
    Chosen, Embedded, Inspected, Script, StopReply, announce,
    live_reply::{
        Deliver, LiveReply, REPLY_COST, TOKENS_PER_FRAME, announce_end, announce_failure,
    },
    models::{
        LanguageModel, Models,
        submission::{Epoch, Submission, Task},
    },
};
use crate::{
    Choice, Embedding, Engine, Error, Request, Result,
    engine::{choice::PendingChoice, embedding::TEXTS_PER_BATCH, reply::Vectors},
    lab::Inspection,
};

/// Extends [`Commands`] with one-off requests that need no conversation.
///
/// Each method spawns an entity for you to [`observe`](EntityCommands::observe). The entity receives
/// its result or a [`ReplyFailed`](crate::ReplyFailed), and is then despawned. Despawn it earlier to
/// cancel, or insert a [`UsesModel`](crate::UsesModel) to use a model other than the default. The
/// request waits for a model to load, as a [`Prompt`](crate::Prompt) does.
pub trait AskExt {
    /// As [`Engine::ask`]. The reply triggers the same events as a conversation's, except for `ToolCalled`.
    fn ask(&mut self, question: impl Into<Request>) -> EntityCommands<'_>;

    /// As [`Engine::ask_for`]. The value comes in a [`Replied`](crate::Replied).
    #[cfg(feature = "typed")]
    fn ask_for<T: crate::TypedReply>(&mut self, question: impl Into<Request>)
    -> EntityCommands<'_>;

    /// As [`Engine::choose`]. The result comes in a [`Chosen`].
    fn choose(
        &mut self,
        question: impl Into<Request>,
        options: impl IntoIterator<Item: Into<String>>,
    ) -> EntityCommands<'_>;

    /// As [`Engine::embed`]. The result comes in an [`Embedded`].
    fn embed(&mut self, texts: impl IntoIterator<Item: Into<String>>) -> EntityCommands<'_>;

    /// As [`Engine::inspect`]. The result comes in an [`Inspected`]. A [`Script`] has no world to read.
    fn inspect<T: Send + Sync + 'static, M>(
        &mut self,
        system: impl IntoSystem<(), T, M, System: ReadOnlySystem> + Clone + Send + Sync + 'static,
    ) -> EntityCommands<'_>;
}

impl AskExt for Commands<'_, '_> {
    fn ask(&mut self, question: impl Into<Request>) -> EntityCommands<'_> {
        self.spawn(Question::Reply(LiveReply::new(question.into()), None))
    }

    #[cfg(feature = "typed")]
    fn ask_for<T: crate::TypedReply>(
        &mut self,
        question: impl Into<Request>,
    ) -> EntityCommands<'_> {
        let ask =
            |request| Question::Reply(LiveReply::new(request), Some(super::typed::deliver::<T>));
        self.spawn(question.into().expecting::<T>().map_or_else(Question::Refused, ask))
    }

    fn choose(
        &mut self,
        question: impl Into<Request>,
        options: impl IntoIterator<Item: Into<String>>,
    ) -> EntityCommands<'_> {
        let (question, options) = (question.into(), options.into_iter().map(Into::into).collect());
        let task = Choose { question, options };
        self.spawn(
            Choice::check(&task.options)
                .map_or_else(Question::Refused, |()| Question::Choice(Submission::new(task))),
        )
    }

    fn embed(&mut self, texts: impl IntoIterator<Item: Into<String>>) -> EntityCommands<'_> {
        let batch = Submission::new(EmbedBatch {
            texts: texts.into_iter().map(Into::into).collect(),
            first: 0,
        });
        self.spawn(Question::Embeddings(Embeddings {
            batch,
            done: Vec::new(),
            done_by: Epoch::default(),
        }))
    }

    fn inspect<T: Send + Sync + 'static, M>(
        &mut self,
        system: impl IntoSystem<(), T, M, System: ReadOnlySystem> + Clone + Send + Sync + 'static,
    ) -> EntityCommands<'_> {
        let announced = move |engine: &Engine| {
            engine.inspect(system.clone().map(|value: T| -> Announce {
                Box::new(|commands, entity| announce(commands, Inspected { entity, value }))
            }))
        };
        self.spawn(Question::Inspection(Submission::new(Inspect(Box::new(announced)))))
    }
}

#[derive(Component)]
pub(super) enum Question {
    Reply(LiveReply, Option<Deliver>),
    Choice(Submission<Choose>),
    Embeddings(Embeddings),
    Inspection(Submission<Inspect>),
    Refused(Error),
}

/// Triggers the event for a result of any type.
type Announce = Box<dyn FnOnce(&mut Commands, Entity) + Send + Sync>;

pub(super) struct Inspect(Box<dyn Fn(&Engine) -> Inspection<Announce> + Send + Sync>);

impl fmt::Debug for Inspect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Inspect").finish_non_exhaustive()
    }
}

impl Task for Inspect {
    type Running = Inspection<Announce>;

    fn start(&self, engine: &Engine) -> Result<Self::Running> {
        Ok(self.0(engine))
    }

    fn start_scripted(&self, _: &mut Script) -> Result<Self::Running> {
        Err(Error::invalid("a script has no engine to inspect"))
    }
}

#[derive(Debug)]
pub(super) struct Choose {
    question: Request,
    options: Vec<String>,
}

impl Task for Choose {
    type Running = PendingChoice;

    fn start(&self, engine: &Engine) -> Result<PendingChoice> {
        engine.start_choice(self.question.clone(), &self.options)
    }

    fn start_scripted(&self, script: &mut Script) -> Result<PendingChoice> {
        let line = script.next_line(&self.question.messages())?.plain_text().into_owned();
        if !self.options.contains(&line) {
            return Err(Error::invalid(format!(
                "the script's line {line:?} is not one of the options"
            )));
        }
        let scores = self.options.iter().map(|it| vec![if *it == line { 0.0 } else { f32::MIN }]);
        let options = (0..self.options.len() as u32).map(|token| vec![token]).collect();
        Ok(PendingChoice { options, scores: Vectors::known(scores.collect()) })
    }
}

/// Texts that are embedded a batch at a time.
pub(super) struct Embeddings {
    batch: Submission<EmbedBatch>,
    done: Vec<Embedding>,
    done_by: Epoch,
}

#[derive(Debug)]
struct EmbedBatch {
    texts: Arc<[String]>,
    first: usize,
}

impl EmbedBatch {
    fn texts(&self) -> impl Iterator<Item = &String> {
        self.texts[self.first..].iter().take(TEXTS_PER_BATCH)
    }
}

impl Task for EmbedBatch {
    type Running = Vectors;

    fn start(&self, engine: &Engine) -> Result<Vectors> {
        engine.start_embedding(self.texts(), self.first)
    }

    fn start_scripted(&self, _: &mut Script) -> Result<Vectors> {
        Ok(Vectors::known(self.texts().map(|text| Script::embed(text)).collect()))
    }
}

impl Embeddings {
    fn poll(&mut self, model: Result<&LanguageModel>) -> Poll<Result<Vec<Embedding>>> {
        self.batch.follow_switch();
        let vectors = ready!(ready!(self.batch.poll(model))?.try_finish())?;
        if self.done.is_empty() || self.done_by == self.batch.epoch {
            self.done.extend(vectors.into_iter().map(Embedding));
            self.done_by = self.batch.epoch.clone();
        } else {
            // Two models' embeddings cannot be compared, so the new one starts from the first text.
            self.done.clear();
        }
        let (texts, first) = (Arc::clone(&self.batch.task.texts), self.done.len());
        if first == texts.len() {
            return Poll::Ready(Ok(mem::take(&mut self.done)));
        }
        self.batch = Submission::new(EmbedBatch { texts, first });
        Poll::Pending
    }
}

impl Question {
    /// Announces its result, once that has come.
    fn advance(
        &mut self,
        entity: Entity,
        models: &Models,
        allowance: &mut usize,
        commands: &mut Commands,
    ) -> Poll<Result<()>> {
        match self {
            Self::Reply(reply, typed) => {
                let (_, outcome) = ready!(reply.advance(entity, models, allowance, commands));
                announce_end(commands, entity, outcome?, *typed);
            }
            Self::Choice(submission) => {
                submission.follow_switch();
                let choice = ready!(ready!(submission.poll(models.of(entity)))?.try_finish())?;
                let option = submission.task.options[choice.index].clone();
                announce(commands, Chosen { entity, option, choice });
            }
            Self::Embeddings(texts) => {
                let embeddings = ready!(texts.poll(models.of(entity)))?;
                announce(commands, Embedded { entity, embeddings });
            }
            Self::Inspection(submission) => {
                submission.follow_switch();
                let result = ready!(submission.poll(models.of(entity)))?.try_take();
                ready!(result.map_or(Poll::Pending, Poll::Ready))?(commands, entity);
            }
            Self::Refused(error) => return Poll::Ready(Err(error.clone())),
        }
        Poll::Ready(Ok(()))
    }
}

pub(super) fn answer_questions(
    models: Models,
    mut questions: Query<(Entity, &mut Question)>,
    mut commands: Commands,
) {
    let mut allowance = TOKENS_PER_FRAME;
    for (entity, mut question) in &mut questions {
        if allowance == 0 {
            break;
        }
        if let Poll::Ready(outcome) =
            question.advance(entity, &models, &mut allowance, &mut commands)
        {
            if let Err(error) = outcome {
                announce_failure(&mut commands, entity, error, None);
            }
            commands.entity(entity).try_despawn();
            allowance = allowance.saturating_sub(REPLY_COST);
        }
    }
}

pub(super) fn on_stop(stop: On<StopReply>, mut questions: Query<&mut Question>) {
    if let Ok(Question::Reply(reply, _)) = questions.get_mut(stop.entity).as_deref_mut() {
        reply.stop();
    }
}
