//! How far to draft.
//!
//! One more draft token is worth making while the tokens that it is expected to add outweigh the time
//! that it takes, at the reply's present speed. Both sides of that are learnt as the reply goes.

use std::time::Duration;

/// How much of what has been learnt is kept from one pass to the next.
const MEMORY: f32 = 0.95;
/// How much more a saved pass is worth than its time when it would have read from flash, which
/// costs energy and is shared with the rest of the device. Near the best length the speed is flat.
const READ_PREMIUM: f32 = 2.5;
const GRADES: usize = 5;

/// How sure a draft token's source was of it, from 0 to 1, in a few steps.
#[derive(Clone, Copy, Debug)]
pub(super) struct Grade(usize);

impl Grade {
    pub fn new(confidence: f32) -> Self {
        Self(((confidence * GRADES as f32) as usize).min(GRADES - 1))
    }
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    /// Whether each pass reads from flash.
    streaming: bool,
    /// For each grade, how many draft tokens were right and how many were checked.
    record: [(f32, f32); GRADES],
    /// Decayed sums over passes.
    passes: f32,
    tokens: f32,
    drafted: f32,
    drafted_squared: f32,
    /// Seconds in the main model, and those times the number of draft tokens.
    checking: f32,
    checking_by_drafted: f32,
    /// Seconds in all.
    elapsed: f32,
}

impl Pace {
    pub fn new(streaming: bool) -> Self {
        Self { streaming, ..Self::default() }
    }

    /// The chance that a draft token of this grade is right, given that those before it are.
    pub fn chance(&self, Grade(grade): Grade) -> f32 {
        let prior = 0.25 + 0.7 * grade as f32 / (GRADES - 1) as f32;
        let (right, checked) = self.record[grade];
        (right + 4.0 * prior) / (checked + 4.0)
    }

    /// The chance that a draft token that has not been made yet will be right.
    pub fn blind_chance(&self) -> f32 {
        let (right, checked) =
            self.record.iter().fold((0.0, 0.0), |sum, grade| (sum.0 + grade.0, sum.1 + grade.1));
        (right + 3.0) / (checked + 4.0)
    }

    /// Whether a draft token with this `chance` of adding a token pays for itself.
    pub fn is_worth(&self, chance: f32) -> bool {
        if self.passes == 0.0 {
            return chance > 0.15;
        }
        let drafted = self.drafted / self.passes;
        // The slope of a pass's time against its draft tokens. While the passes have been too alike to
        // tell, it is drawn towards zero, and the longer drafts that follow settle the matter.
        let spread = self.drafted_squared - drafted * self.drafted;
        let row = (self.checking_by_drafted - drafted * self.checking) / (spread + 8.0);
        let making = (self.elapsed - self.checking) / self.drafted.max(1.0);
        let premium = if self.streaming { READ_PREMIUM } else { 1.0 };
        premium * chance * self.elapsed / self.tokens > row.max(0.0) + making
    }

    /// Takes in a pass that checked `grades`, of which the first `accepted` were right.
    pub fn learn(
        &mut self,
        grades: &[Grade],
        accepted: usize,
        checking: Duration,
        elapsed: Duration,
    ) {
        for (index, &Grade(grade)) in grades.iter().enumerate().take(accepted + 1) {
            let (right, checked) = &mut self.record[grade];
            (*right, *checked) =
                (*right * MEMORY + f32::from(index < accepted), *checked * MEMORY + 1.0);
        }
        let (drafted, checking) = (grades.len() as f32, checking.as_secs_f32());
        for (sum, term) in [
            (&mut self.passes, 1.0),
            (&mut self.tokens, accepted as f32 + 1.0),
            (&mut self.drafted, drafted),
            (&mut self.drafted_squared, drafted * drafted),
            (&mut self.checking, checking),
            (&mut self.checking_by_drafted, checking * drafted),
            (&mut self.elapsed, elapsed.as_secs_f32()),
        ] {
            *sum = *sum * MEMORY + term;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Passes of 100 ms, plus `row_ms` for each draft token, that give two tokens each.
    fn pace(row_ms: u64) -> Pace {
        let mut pace = Pace::default();
        for drafted in (1..8).cycle().take(70) {
            let time = Duration::from_millis(100 + row_ms * drafted as u64);
            pace.learn(&vec![Grade::new(0.5); drafted], 1, time, time);
        }
        pace
    }

    #[test]
    fn long_shots_are_taken_only_where_rows_are_cheap() {
        // A token takes 52 ms and a row 1 ms; then 130 ms and 40 ms.
        assert!(pace(1).is_worth(0.05) && !pace(1).is_worth(0.01));
        assert!(pace(40).is_worth(0.35) && !pace(40).is_worth(0.25));
    }

    #[test]
    fn a_grade_that_keeps_failing_loses_its_credit() {
        let (mut pace, sure) = (Pace::default(), Grade::new(1.0));
        assert!(pace.chance(sure) > 0.9);
        (0..50).for_each(|_| pace.learn(&[sure], 0, Duration::ZERO, Duration::ZERO));
        assert!(pace.chance(sure) < 0.2);
    }
}
