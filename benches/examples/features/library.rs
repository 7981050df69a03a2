//! Through a blocking [`Engine`].

use std::{path::PathBuf, time::Instant};

use bevy_ganglion::{RestoredCache, prelude::*};
use ganglion_benches::Outcome;

use crate::{
    Interface, Setup, Times,
    cases::{Case, Feature},
};

struct Library {
    engine: Engine,
    save: PathBuf,
}

pub fn start<'a>(setup: &'a Setup) -> Outcome<Box<dyn Interface + 'a>> {
    Ok(Box::new(Library { engine: setup.builder().build()?, save: setup.scratch.join("saved") }))
}

impl Interface for Library {
    fn time(&mut self, case: &Case) -> Outcome<Option<Times>> {
        let (start, mut cast, mut replies) = (Instant::now(), Vec::new(), Vec::new());
        for prompt in &case.prompts {
            let conversation = case.conversation(prompt)?;
            let request = Request::conversation(&conversation);
            replies.push(self.engine.generate(match case.feature {
                Feature::Call(_) => request.tool_choice(ToolChoice::Required),
                Feature::Logprobs(top) => request.logprobs(top),
                _ => request,
            })?);
            cast.push(conversation);
        }
        replies[0]
            .find(|piece| !piece.as_ref().is_ok_and(|it| it.text().is_empty()))
            .transpose()?;
        let first = start.elapsed();
        for (conversation, reply) in cast.iter_mut().zip(replies) {
            conversation.push(reply.finish()?.turn());
        }
        if !matches!(case.feature, Feature::Saving) {
            return Ok(Some([first, start.elapsed()]));
        }

        let start = Instant::now();
        self.engine.save(&cast[0], &self.save)?;
        let saving = start.elapsed();
        check_restored(self.engine.restore(&self.save)?.cache)?;
        Ok(Some([saving, start.elapsed() - saving]))
    }
}

/// A restore without the KV cache would be quick for the wrong reason.
pub fn check_restored(cache: RestoredCache) -> Outcome {
    match cache {
        RestoredCache::Loaded { .. } => Ok(()),
        other => Err(format!("the KV cache was not restored: {other:?}").into()),
    }
}
