//! Adaptive draft length.
//!
//! Another draft token is worthwhile while the tokens that it is expected to add outweigh the time that it
//! takes, at the reply's current speed. Both are estimated as the reply is generated.

use std::time::Duration;

use crate::request::Draft;

/// How much of what has been learnt is kept from one pass to the next.
const MEMORY: f32 = 0.95;
/// The weight of each prior, in observations.
const PRIOR_WEIGHT: f32 = 4.0;
const GRADES: usize = 5;

/// The draft source's confidence in a token, quantized to a few levels.
#[derive(Clone, Copy, Debug)]
pub(super) struct ConfidenceBucket(usize);

impl ConfidenceBucket {
    pub fn new(confidence: f32) -> Self {
        Self(((confidence * GRADES as f32) as usize).min(GRADES - 1))
    }
}

/// What is known before a reply's first pass.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct Costs {
    /// The prior for the cost of one more row, as a fraction of a one-row pass.
    row: f32,
    /// What a saved pass is worth, as a multiple of its time.
    worth: f32,
    /// Whether making a draft token takes time.
    is_computed: bool,
}

impl Costs {
    /// `new_experts` is the share of a pass's weights that one more row has to read, in a MoE model.
    pub fn new(source: Draft, new_experts: Option<f32>, is_streaming: bool) -> Self {
        let is_dense = new_experts.is_none();
        let row = match (new_experts, is_streaming) {
            (None, true) => 0.04,
            (None, false) => 0.12,
            (Some(share), false) => 0.12 + 0.88 * share,
            // From flash the experts take most of the time, whatever their share of the bytes.
            (Some(share), true) => (0.12 + 0.88 * share).max(0.5),
        };
        let worth = match source {
            // These sources are on by default, so they draft only when a clear gain is expected.
            Draft::Lookup => 0.8,
            Draft::Head => 0.9,
            // Reads cost energy, and the rest of the device shares the flash. Near the best length
            // the speed is flat.
            Draft::Model if is_dense && is_streaming => 2.5,
            Draft::Model => 1.0,
        };
        Self { row, worth, is_computed: source != Draft::Lookup }
    }
}

/// How long a pass took.
#[derive(Clone, Copy, Debug)]
pub(crate) struct PassTime {
    /// In the main model.
    pub checking: Duration,
    /// Since the pass before.
    pub elapsed: Duration,
}

#[derive(Clone, Debug, Default)]
pub(super) struct Pace {
    costs: Costs,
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
    pub fn new(costs: Costs) -> Self {
        Self { costs, ..Self::default() }
    }

    /// The chance that a draft token of this grade is right, given that those before it are.
    pub fn chance(&self, ConfidenceBucket(grade): ConfidenceBucket) -> f32 {
        let prior = 0.2 + 0.7 * grade as f32 / (GRADES - 1) as f32;
        let (right, checked) = self.record[grade];
        (right + PRIOR_WEIGHT * prior) / (checked + PRIOR_WEIGHT)
    }

    /// The chance that a draft token that has not been made yet will be right.
    pub fn blind_chance(&self) -> f32 {
        let (right, checked) =
            self.record.iter().fold((0.0, 0.0), |sum, grade| (sum.0 + grade.0, sum.1 + grade.1));
        (right + PRIOR_WEIGHT * 0.75) / (checked + PRIOR_WEIGHT)
    }

    /// Whether a draft token with this `chance` of acceptance is worth its time, in a pass that `company`
    /// replies share. Its row slows all of them, but can add a token to only one.
    pub fn is_worth(&self, chance: f32, company: usize) -> bool {
        let Costs { row, worth, is_computed } = self.costs;
        let (chance, row) = (chance / company as f32, row / (1.0 + row * (company - 1) as f32));
        if self.passes == 0.0 {
            return worth * chance > row;
        }
        let drafted = self.drafted / self.passes;
        // The regression slope of pass time against the number of draft tokens. It is shrunk towards the
        // prior while the passes are too similar to estimate it.
        let guess = row * self.checking / (self.passes + row * self.drafted);
        let spread = self.drafted_squared - drafted * self.drafted;
        let rise = self.checking_by_drafted - drafted * self.checking;
        let row = (rise + PRIOR_WEIGHT * guess) / (spread + PRIOR_WEIGHT);
        let elapsed = if is_computed { self.elapsed } else { self.checking };
        let making = (elapsed - self.checking) / self.drafted.max(1.0);
        worth * chance * elapsed / self.tokens > row.max(guess / 4.0) + making
    }

    /// Takes in whether a token of this grade was right.
    pub fn record(&mut self, ConfidenceBucket(grade): ConfidenceBucket, is_right: bool) {
        let (right, checked) = &mut self.record[grade];
        (*right, *checked) = (*right * MEMORY + f32::from(is_right), *checked * MEMORY + 1.0);
    }

    /// Takes in a pass that checked `drafted` tokens, of which `accepted` were right.
    pub fn time(
        &mut self,
        drafted: usize,
        accepted: usize,
        PassTime { checking, elapsed }: PassTime,
    ) {
        let (drafted, checking) = (drafted as f32, checking.as_secs_f32());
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
        let mut pace = Pace::new(Costs { row: 0.01, worth: 1.0, is_computed: true });
        for drafted in (1..8).cycle().take(70) {
            let time = Duration::from_millis(100 + row_ms * drafted as u64);
            pace.time(drafted, 1, PassTime { checking: time, elapsed: time });
        }
        pace
    }

    #[test]
    fn long_shots_are_taken_only_where_rows_are_cheap() {
        // A token takes 52 ms and a row 1 ms; then 130 ms and 40 ms.
        assert!(pace(1).is_worth(0.05, 1) && !pace(1).is_worth(0.01, 1));
        assert!(pace(40).is_worth(0.35, 1) && !pace(40).is_worth(0.25, 1));
    }

    #[test]
    fn a_mixture_that_has_not_drafted_yet_takes_only_likely_tokens() {
        let mut pace = Pace::new(Costs::new(Draft::Lookup, Some(0.3), true));
        let time =
            PassTime { checking: Duration::from_millis(50), elapsed: Duration::from_secs(1) };
        (0..50).for_each(|_| pace.time(0, 0, time));
        assert!(pace.is_worth(0.9, 1) && !pace.is_worth(0.5, 1) && !pace.is_worth(0.9, 4));
    }

    #[test]
    fn a_grade_that_keeps_failing_loses_its_credit() {
        let (mut pace, sure) = (Pace::default(), ConfidenceBucket::new(1.0));
        assert!(pace.chance(sure) > 0.8);
        (0..50).for_each(|_| pace.record(sure, false));
        assert!(pace.chance(sure) < 0.2);
    }
}
