//! Striking each of a job's writes in turn.

use std::{fmt::Display, fs, path::Path, sync::mpsc};

use crate::{Call, ENOSPC, Effect, Faults, WRITES, strike};

impl Faults {
    /// Checks a job that replaces the file at `path`, and returns the calls that it makes.
    ///
    /// The disk fills at each of them in turn. The job must say so, leave the folder as it was, and
    /// work the next time. The old file must also be whole at each, as a kill there would leave it.
    pub fn assert_replaces_whole<E: Display>(
        &self,
        path: &Path,
        job: impl Fn() -> Result<(), E>,
    ) -> Vec<Call> {
        let (folder, name) = (path.parent().unwrap(), path.file_name().unwrap().to_str().unwrap());
        let job = || job().map_err(|error| error.to_string());
        let (old, files) = (fs::read(path).unwrap(), files_in(folder));

        let ((send, moments), watched, whole) = (mpsc::channel(), path.to_owned(), old.clone());
        let watch = move |call| {
            if WRITES.contains(&call) {
                send.send((call, fs::read(&watched).is_ok_and(|now| now == whole))).unwrap();
            }
            None
        };
        self.inject(watch, job).0.unwrap();
        let (calls, were_whole): (Vec<_>, Vec<_>) = moments.into_iter().unzip();
        let new = fs::read(path).unwrap();
        assert!(new != old && !were_whole.contains(&false), "{calls:?} {were_whole:?}");
        assert!(calls.ends_with(&[Call::Sync, Call::Rename]), "{calls:?}");

        for nth in 0..calls.len() {
            fs::write(path, &old).unwrap();
            let (outcome, struck) =
                self.inject(strike(WRITES, nth..=nth, Effect::Fail(ENOSPC)), job);
            let context = format!("at call {nth}, {struck:?}: {outcome:?}");
            let says = |words| outcome.as_ref().is_err_and(|message| message.contains(words));
            assert!(says("No space left") && says(name), "{context}");
            assert!(fs::read(path).unwrap() == old && files_in(folder) == files, "{context}");
            job().unwrap();
            assert!(fs::read(path).unwrap() == new, "{context}");
        }
        calls
    }
}

/// The names in `folder`, in order. One that is not there has none.
pub fn files_in(folder: &Path) -> Vec<String> {
    let names = fs::read_dir(folder).into_iter().flatten().map(|entry| entry.unwrap().file_name());
    let mut names: Vec<_> = names.map(|name| name.into_string().unwrap()).collect();
    names.sort();
    names
}
