//! Through the plugin, in an app whose frames are a millisecond apart.

use std::{
    path::PathBuf,
    thread,
    time::{Duration, Instant},
};

use bevy_ecs::prelude::*;
use bevy_ganglion::{RestoredCache, prelude::*};
use ganglion_benches::Outcome;

use crate::{
    Interface, Setup, Times,
    cases::{Case, Feature},
    library::check_restored,
};

struct Game {
    app: App,
    save: PathBuf,
}

/// What the observers have seen.
#[derive(Default, Resource)]
struct Heard {
    first_text: Option<Instant>,
    /// The outcome of each load, reply, save and restore that has ended.
    ends: Vec<bevy_ganglion::Result<Option<RestoredCache>>>,
}

pub fn start<'a>(setup: &'a Setup) -> Outcome<Box<dyn Interface + 'a>> {
    let mut app = App::new();
    app.add_plugins(GanglionPlugin::new(setup.builder()))
        .init_resource::<Heard>()
        .add_observer(|_: On<ReplyText>, mut heard: ResMut<Heard>| {
            heard.first_text.get_or_insert_with(Instant::now);
        })
        .add_observer(ends(|_: &ModelLoaded| Ok(None)))
        .add_observer(ends(|failed: &ModelFailed| Err(failed.error.clone())))
        .add_observer(ends(|_: &ReplyFinished| Ok(None)))
        .add_observer(ends(|failed: &ReplyFailed| Err(failed.error.clone())))
        .add_observer(ends(|saved: &ConversationSaved| saved.result.clone().map(|()| None)))
        .add_observer(ends(|it: &ConversationRestored| it.result.clone().map(Some)));
    let mut game = Game { app, save: setup.scratch.join("saved") };
    game.wait_for(1)?;
    Ok(Box::new(game))
}

fn ends<E: Event>(
    outcome: fn(&E) -> bevy_ganglion::Result<Option<RestoredCache>>,
) -> impl Fn(On<E>, ResMut<Heard>) {
    move |event, mut heard| heard.ends.push(outcome(&event))
}

impl Game {
    /// Runs frames until `count` things have ended, and says when the first text came.
    fn wait_for(&mut self, count: usize) -> Outcome<Option<Instant>> {
        while self.app.world().resource::<Heard>().ends.len() < count {
            thread::sleep(Duration::from_millis(1));
            self.app.update();
        }
        let heard = std::mem::take(&mut *self.app.world_mut().resource_mut::<Heard>());
        for end in heard.ends {
            end?.map(check_restored).transpose()?;
        }
        Ok(heard.first_text)
    }
}

impl Interface for Game {
    fn time(&mut self, case: &Case) -> Outcome<Option<Times>> {
        if matches!(case.feature, Feature::Call(_) | Feature::Logprobs(_)) {
            return Ok(None);
        }
        let (start, mut cast) = (Instant::now(), Vec::new());
        for prompt in &case.prompts {
            let entity = self.app.world_mut().spawn(case.conversation(prompt)?).id();
            self.app.world_mut().trigger(Prompt::as_is(entity));
            cast.push(entity);
        }
        let first = self.wait_for(cast.len())?.unwrap_or_else(Instant::now);
        let mut times = [first - start, start.elapsed()];
        if matches!(case.feature, Feature::Saving) {
            let start = Instant::now();
            self.app.world_mut().trigger(SaveConversation::new(cast[0], &self.save));
            self.wait_for(1)?;
            let saving = start.elapsed();
            self.app.world_mut().trigger(RestoreConversation::new(cast[0], &self.save));
            self.wait_for(1)?;
            times = [saving, start.elapsed() - saving];
        }
        cast.into_iter().for_each(|entity| _ = self.app.world_mut().despawn(entity));
        Ok(Some(times))
    }
}
