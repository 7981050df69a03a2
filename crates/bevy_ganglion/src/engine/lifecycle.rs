//! Changing a running engine: its memory budget, suspension and speed limit.

use std::{
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use ganglion_plan::{MachineMemory, Plan};
use ganglion_runtime::Runtime;

use super::{
    builder::{demand::MemoryRequirements, resolve},
    thread::lock,
};
use crate::{Budget, Bytes, Engine, Error, MemoryNeeds, Result};

/// The lowest speed limit, in tokens/s.
const SLOWEST: f32 = 0.001;

/// What an engine needs to follow a new budget, and what it has been told so far.
#[derive(Debug)]
pub(crate) struct Lifecycle {
    demand: MemoryRequirements,
    /// How many reads can hold page cache at once. It is fixed at load.
    readers: usize,
    /// The plan at load. Its context was fixed before it was known whether direct I/O works, so
    /// replanning could give another.
    first: Plan,
    /// Held during a change, so that changes reach the runtime in the order that they are recorded here.
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    plan: Plan,
    is_suspended: bool,
}

impl Lifecycle {
    pub fn new(demand: MemoryRequirements, readers: usize, plan: Plan) -> Self {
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
    /// The current memory budget.
    pub fn memory(&self) -> Bytes {
        self.lifecycle.state().plan.budget
    }

    /// The context length: the maximum number of tokens in a prompt and its reply together. It changes
    /// with the budget.
    pub fn context(&self) -> usize {
        self.lifecycle.state().plan.context
    }

    /// Changes the memory budget, even in the middle of a reply. Lowering it interrupts the engine, and
    /// the memory has been returned to the operating system when this call returns.
    ///
    /// The [`context`](Self::context) changes with the budget. A context that was set on the builder shrinks while
    /// the budget is too low for it, down to 512 tokens. A reply that outgrows the new context ends with
    /// [`Length`](crate::FinishReason::Length), and a prompt that no longer fits and is still in prefill fails with
    /// [`PromptTooLong`](crate::ErrorKind::PromptTooLong). Other replies are not affected.
    ///
    /// # Errors
    ///
    /// [`BudgetTooSmall`](crate::ErrorKind::BudgetTooSmall) if `budget` is below the minimum. The old
    /// budget then stays.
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

    /// Lowers the budget to half of the memory in use. Call it when the operating system warns that memory is low.
    ///
    /// It does not go past the budget that [keeps the fixed weights in memory](MemoryNeeds::pinned)
    /// until it is called again, and never goes below the minimum budget.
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

    /// Stops all work by the end of the current layer, and frees the weights, including an
    /// accelerator's copies, before it returns. The KV caches stay, as do the tiny norms and biases.
    ///
    /// Replies pause, and new requests are queued. Cancelling and saving still work.
    ///
    /// # Errors
    ///
    /// If the engine has [`Stopped`](crate::ErrorKind::Stopped).
    pub fn suspend(&self) -> Result<()> {
        let mut state = self.lifecycle.state();
        state.is_suspended = true;
        self.thread.interrupt(Runtime::suspend)
    }

    /// Continues after [`suspend`](Self::suspend). Replies have the same text as without the suspension.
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

    /// Limits each reply to a number of tokens/s, or removes the limit with `None`. The engine sleeps
    /// between tokens. Prefill still runs at full speed.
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
                "a speed limit of {limit} tokens/s is out of range: give {SLOWEST} or \
                 more, or suspend the engine"
            );
            Err(Error::invalid(message))
        }
    }
}

/// The machine's free memory, which an engine with an automatic budget monitors.
pub(crate) fn free_memory() -> Option<Bytes> {
    MachineMemory::now().ok().map(|memory| memory.free)
}
