use std::fs;

use bevy_asset::{AssetPlugin, AssetServer};

use super::*;
use crate::support::asset;

/// An app whose assets are in the test's folder. The plugin comes before Bevy's, or after.
fn with_assets(cache: &Cache, is_first: bool) -> Game {
    let file_path = cache.0.path().to_str().unwrap().to_owned();
    let bevys = (TaskPoolPlugin::default(), AssetPlugin { file_path, ..AssetPlugin::default() });
    if is_first {
        let mut game = Game::without_model();
        game.0.add_plugins(bevys).finish();
        return game;
    }
    let mut app = App::new();
    app.add_plugins(bevys);
    Game::in_app(app, GanglionPlugin::default())
}

fn load(game: &mut Game, cache: &Cache, path: &'static str) {
    let source = ModelSource::asset(game.0.world().resource::<AssetServer>().load(path));
    game.ganglion()
        .load(Engine::builder(source).cache_folder(cache.path("cache")).memory(Bytes::mib(64)));
}

#[test]
fn a_model_is_found_under_the_asset_root() {
    for is_first in [true, false] {
        let cache = Cache::new();
        fs::create_dir(cache.path("models")).unwrap();
        fs::copy(asset(MODEL), cache.path("models/keeper é.gguf")).unwrap();
        let mut game = with_assets(&cache, is_first);
        load(&mut game, &cache, "models/keeper é.gguf");
        // This is for the engine that has yet to be found.
        game.ganglion().set_memory(Bytes::mib(48));
        let entity = game.spawn(character(1));
        game.send(Prompt::user(entity, "Hello"));
        game.wait::<ReplyFinished>(1);
        assert_eq!(game.history(entity), history_alone(&cache, 1, &["Hello"]));
        assert_eq!(game.wait::<BudgetChanged>(1).result.unwrap(), Bytes::mib(48));
    }
}

#[test]
fn a_missing_asset_fails_and_is_looked_for_again_by_a_reload() {
    let cache = Cache::new();
    let mut game = with_assets(&cache, false);
    load(&mut game, &cache, "late.gguf");
    let error = game.wait::<ModelFailed>(1).error;
    assert!(
        error.kind() == ErrorKind::NotFound && error.to_string().contains("late.gguf"),
        "{error}"
    );
    fs::copy(asset(MODEL), cache.path("late.gguf")).unwrap();
    game.ganglion().reload();
    game.wait::<ModelLoaded>(1);

    load(&mut game, &cache, "../outside.gguf");
    assert!(game.wait::<ModelFailed>(2).error.to_string().contains("inside the asset folder"));
}

/// Reading this one into memory would take a terabyte.
#[test]
#[cfg(target_os = "linux")]
fn the_asset_server_reads_none_of_it() {
    let cache = Cache::new();
    fs::write(cache.path("huge.gguf"), fs::read(asset(MODEL)).unwrap()).unwrap();
    fs::File::options()
        .write(true)
        .open(cache.path("huge.gguf"))
        .unwrap()
        .set_len(1 << 40)
        .unwrap();
    let mut game = with_assets(&cache, false);
    load(&mut game, &cache, "huge.gguf");
    game.wait::<ModelLoaded>(1);
}
