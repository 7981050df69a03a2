//! Models that come and go while the app runs.
//!
//! A [`LanguageModel`] holds one model. The default one is in the resource [`Ganglion`], and others are components.
//! Each has a [`host`] thread for whatever would block a frame, and work reaches it as a [`submission`].

#[cfg(feature = "asset")]
pub(super) mod asset;
pub(super) mod host;
mod language_model;
mod load;
mod script;
mod state;
pub(super) mod submission;

use std::{
    mem,
    ops::{Deref, DerefMut},
};

use bevy_ecs::{prelude::*, system::SystemParam};
use ganglion_kernels::IS_OPTIMISED;

use super::MemoryWarning;
use crate::{Error, Result, engine::prepared::UNOPTIMISED};
use host::Hosts;
pub use language_model::LanguageModel;
pub use script::Script;
pub use state::*;

/// The default model, which answers every entity that has no [`UsesModel`]. It dereferences to a
/// [`LanguageModel`], and can also suspend all models together.
#[derive(Resource, Debug)]
pub struct Ganglion {
    model: LanguageModel,
    entity: Entity,
    is_suspended: bool,
    is_in_background: bool,
}

/// Makes a conversation or a question use the [`LanguageModel`] of the given entity, and not the default model.
///
/// Like any relationship it is removed if that entity is despawned, and the default model takes over.
#[derive(Component, Clone, Copy, Debug, PartialEq, Eq)]
#[relationship(relationship_target = UsedBy)]
pub struct UsesModel(#[entities] pub Entity);

/// The entities that [use](UsesModel) a model.
#[derive(Component, Debug)]
#[relationship_target(relationship = UsesModel)]
pub struct UsedBy(Vec<Entity>);

impl Ganglion {
    pub(super) fn insert(world: &mut World, mut model: LanguageModel) {
        model.host.start(&world.get_resource_or_init::<Hosts>());
        world.insert_resource(Self {
            model,
            entity: Entity::PLACEHOLDER,
            is_suspended: false,
            is_in_background: false,
        });
        let id = world.register_component::<Self>();
        if let Some(entity) = world.resource_entities().get(id) {
            world.resource_mut::<Self>().entity = entity;
        }
    }

    /// The target entity of the default model's events.
    pub fn entity(&self) -> Entity {
        self.entity
    }

    /// [Suspends](LanguageModel::suspend) every model: the default one immediately, and the others in the next
    /// frame. With the feature `lifecycle`, this also happens when the app goes to the background.
    pub fn suspend(&mut self) {
        self.is_suspended = true;
        self.model.follow_app(true);
    }

    /// Undoes [`suspend`](Self::suspend), once the app is not in the background.
    pub fn resume(&mut self) {
        self.is_suspended = false;
        self.model.follow_app(self.is_in_background);
    }

    #[cfg(feature = "lifecycle")]
    pub(super) fn set_background(&mut self, is_in_background: bool) {
        self.is_in_background = is_in_background;
    }
}

impl Deref for Ganglion {
    type Target = LanguageModel;

    fn deref(&self) -> &LanguageModel {
        &self.model
    }
}

impl DerefMut for Ganglion {
    fn deref_mut(&mut self) -> &mut LanguageModel {
        &mut self.model
    }
}

/// Finds the model that answers an entity.
#[derive(SystemParam)]
pub(super) struct Models<'w, 's> {
    default: Option<Res<'w, Ganglion>>,
    others: Query<'w, 's, &'static LanguageModel>,
    users: Query<'w, 's, &'static UsesModel>,
}

impl Models<'_, '_> {
    pub fn of(&self, user: Entity) -> Result<&LanguageModel> {
        let Ok(&UsesModel(model)) = self.users.get(user) else { return self.default() };
        if self.default.as_ref().is_some_and(|default| default.entity == model) {
            return self.default();
        }
        self.others.get(model).map_err(|_| {
            Error::invalid(format!(
                "`UsesModel` names entity {model}, which has no `LanguageModel`"
            ))
        })
    }

    /// The model whose host thread reads and writes `user`'s files. Messages need no model, so the
    /// default host will do.
    pub fn for_files_of(&self, user: Entity) -> Result<&LanguageModel> {
        self.of(user).or_else(|_| self.default())
    }

    fn default(&self) -> Result<&LanguageModel> {
        let removed = || {
            Error::invalid(
                "the resource `Ganglion` was removed: keep it, and call `unload` instead",
            )
        };
        self.default.as_ref().map(|default| &default.model).ok_or_else(removed)
    }
}

/// Every model, the default one first.
#[derive(SystemParam)]
pub(super) struct AllModels<'w, 's> {
    default: Option<ResMut<'w, Ganglion>>,
    others: Query<'w, 's, (Entity, &'static mut LanguageModel)>,
}

impl AllModels<'_, '_> {
    pub fn iter_mut(&mut self) -> impl Iterator<Item = (Entity, Mut<'_, LanguageModel>)> {
        let default = self.default.as_mut().map(|default| {
            (default.entity, default.reborrow().map_unchanged(|default| &mut default.model))
        });
        default.into_iter().chain(&mut self.others)
    }
}

/// Starts the host thread immediately, so that a later save is carried out even if no frame follows.
pub(super) fn on_insert(
    inserted: On<Insert<LanguageModel>>,
    hosts: Res<Hosts>,
    mut models: Query<&mut LanguageModel>,
) {
    models.get_mut(inserted.entity).into_iter().for_each(|mut model| model.host.start(&hosts));
}

/// Takes in what each model has to tell. It also starts the host of one that was spawned before the
/// plugin was added, or assigned over another.
pub(super) fn follow_models(
    hosts: Res<Hosts>,
    mut models: AllModels,
    mut has_warned: Local<bool>,
    mut commands: Commands,
) {
    let is_suspended =
        models.default.as_ref().is_some_and(|it| it.is_suspended || it.is_in_background);
    for (entity, mut model) in models.iter_mut() {
        let unseen = model.bypass_change_detection();
        unseen.host.start(&hosts);
        let has_changed = unseen.follow_app(is_suspended);
        unseen.play_script();
        if !IS_OPTIMISED && unseen.has_engine() && !mem::replace(&mut *has_warned, true) {
            log::warn!("{UNOPTIMISED}");
        }
        if unseen.read_news(entity, &mut commands) || has_changed {
            model.set_changed();
        }
    }
    hosts.join_finished();
}

pub(super) fn on_memory_warning(_: On<MemoryWarning>, mut models: AllModels) {
    models.iter_mut().for_each(|(_, model)| model.shed_memory());
}
