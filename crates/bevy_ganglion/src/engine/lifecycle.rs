//! An engine under a phone's pressures: less memory, the background, the battery.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use ganglion_plan::{MachineMemory, Plan};
use ganglion_runtime::Runtime;

use super::{
    builder::{demand::Demand, resolve},
    thread::lock,
};
use crate::{Budget, Bytes, Engine, Error, MemoryNeeds, Result};

/// The lowest speed limit, in tokens a second.
const SLOWEST: f32 = 0.001;

/// What an engine needs to follow a new budget, and what it has been told so far.
#[derive(Debug)]
pub(crate) struct Lifecycle {
    demand: Demand,
    /// How many reads can hold page cache at once. It is fixed at load.
    readers: usize,
    /// The plan at load, whose context was promised before the way of reading was known.
    first: Plan,
    /// Held while a change is made, so that changes reach the runtime in the order of record.
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    plan: Plan,
    is_suspended: bool,
}

impl Lifecycle {
    pub fn new(demand: Demand, readers: usize, plan: Plan) -> Self {
        let state = Mutex::new(State { plan: plan.clone(), is_suspended: false });
        Self { demand, readers, first: plan, state }
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.state)
    }

    fn plan(&self, budget: Bytes) -> Result<Plan> {
        if budget == self.first.budget {
            return Ok(self.first.clone());
        }
        let mut plan = self.demand.replan(budget, self.readers)?;
        plan.tuning = self.first.tuning.for_any_budget();
        Ok(plan)
    }
}

impl Engine {
    /// The memory budget that the engine keeps to.
    pub fn memory(&self) -> Bytes {
        self.lifecycle.state().plan.budget
    }

    /// The most tokens that a prompt and its reply can have together. It follows the budget.
    pub fn context(&self) -> usize {
        self.lifecycle.state().plan.context
    }

    /// Changes the budget, also in the middle of a reply. A lower one interrupts the engine, and
    /// the memory is back with the system when this returns.
    ///
    /// The [`context`](Self::context) follows. One that was set on the builder shrinks while the
    /// budget is too low for it, down to 512 tokens. A reply that passes the new context ends there
    /// with [`Length`](crate::FinishReason::Length), and a prompt that is still being read fails
    /// with [`PromptTooLong`](crate::ErrorKind::PromptTooLong); no other changes.
    ///
    /// # Errors
    ///
    /// [`BudgetTooSmall`](crate::ErrorKind::BudgetTooSmall), at once. The old budget then stays.
    pub fn set_memory(&self, budget: impl Into<Budget>) -> Result<()> {
        let budget = budget.into();
        let plan = self.lifecycle.plan(resolve(budget)?)?;
        let mut state = self.lifecycle.state();
        let is_lower = plan.budget < state.plan.budget;
        state.plan = plan.clone();
        let apply = move |runtime: &mut Runtime| {
            runtime.watch_memory((budget == Budget::Auto).then_some(free_memory));
            runtime.set_plan(plan);
        };
        if is_lower { self.thread.interrupt(apply) } else { self.thread.send(apply) }
    }

    /// Answers the system's warning that memory is low, by lowering the budget to half of what is in
    /// use. It stops once at the budget that [pins](MemoryNeeds::pinned) the weights that every token
    /// needs, and never goes below the least.
    ///
    /// # Errors
    ///
    /// If the engine has [`Stopped`](crate::ErrorKind::Stopped).
    pub fn shed_memory(&self) -> Result<()> {
        let (MemoryNeeds { least, pinned, .. }, budget) =
            (self.lifecycle.demand.needs(), self.memory());
        let floor = if budget > pinned { pinned } else { least };
        let half = Bytes::mib(self.stats().memory.0 >> 21);
        self.set_memory(half.max(floor).min(budget))
    }

    /// Stops all work within a layer, and frees the weights and an accelerator's copies before it
    /// returns. The KV caches stay, and so do the norms and biases, which are tiny.
    ///
    /// Replies wait, and new ones can be asked for. Cancelling and saving still work.
    ///
    /// # Errors
    ///
    /// If the engine has [`Stopped`](crate::ErrorKind::Stopped).
    pub fn suspend(&self) -> Result<()> {
        let mut state = self.lifecycle.state();
        state.is_suspended = true;
        self.thread.interrupt(Runtime::suspend)
    }

    /// Goes on from where [`suspend`](Self::suspend) left off, to the same text.
    ///
    /// # Errors
    ///
    /// If the engine has [`Stopped`](crate::ErrorKind::Stopped).
    pub fn resume(&self) -> Result<()> {
        let mut state = self.lifecycle.state();
        state.is_suspended = false;
        self.thread.send(Runtime::resume)
    }

    /// Whether [`suspend`](Self::suspend) was called since the last [`resume`](Self::resume).
    pub fn is_suspended(&self) -> bool {
        self.lifecycle.state().is_suspended
    }

    /// Caps the speed of each reply, or lifts the cap. The engine sleeps between tokens. Prompts
    /// are still read at full speed.
    ///
    /// # Errors
    ///
    /// If the limit is below 0.001, or is not a number.
    pub fn set_speed_limit(&self, tokens_per_second: Option<f32>) -> Result<()> {
        let interval = token_interval(tokens_per_second)?;
        self.thread.send(move |runtime| runtime.set_token_interval(interval))
    }
}

/// The time between tokens under a speed limit.
pub(crate) fn token_interval(tokens_per_second: Option<f32>) -> Result<Option<Duration>> {
    match tokens_per_second {
        None => Ok(None),
        Some(limit) if limit >= SLOWEST => Ok(Some(Duration::from_secs_f32(limit.recip()))),
        Some(limit) => {
            let message = format!(
                "a speed limit of {limit} tokens a second is out of range: give {SLOWEST} or \
                 more, or suspend the engine"
            );
            Err(Error::invalid(message))
        }
    }
}

/// What an engine with an automatic budget watches while it runs.
pub(crate) fn free_memory() -> Option<Bytes> {
    MachineMemory::now().ok().map(|memory| memory.free)
}
