//! Multiple choice: scoring given answers by their likelihood.
//!
//! Nothing is sampled. Each option is scored as the start of the reply, all in one batch over a
//! prompt that is computed once.

use std::task::Poll;

use ganglion_runtime::Task;

use super::{
    reply::Vectors,
    request::{check_length, prompt_bytes},
};
use crate::{Engine, Error, Request, Result};

/// The result of [`Engine::choose`]: which of the given options the model would answer with.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Choice {
    /// The index of the most likely option. A tie goes to the first.
    pub index: usize,
    /// For each option, the chance that the reply starts with it, given that it starts with one of
    /// them. They add up to 1.
    pub probabilities: Vec<f64>,
}

/// A [`Choice`] whose options are being scored.
#[derive(Debug)]
pub(crate) struct PendingChoice {
    /// Each option's tokens.
    pub options: Vec<Vec<u32>>,
    /// Those tokens' log-probabilities.
    pub scores: Vectors,
}

impl Choice {
    /// The maximum number of options.
    pub const MAX_OPTIONS: usize = 64;

    fn new(options: &[Vec<u32>], scores: &[Vec<f32>]) -> Self {
        let totals = scores.iter().map(|it| it.iter().copied().map(f64::from).sum::<f64>());
        let highest = totals.clone().fold(f64::NEG_INFINITY, f64::max);
        let mut weights: Vec<_> = totals.map(|total| (total - highest).exp()).collect();

        // A reply that starts with "Yes please" counts for that, and not for "Yes" as well.
        let mut longest_first: Vec<_> = (0..options.len()).collect();
        longest_first.sort_by_key(|&index| usize::MAX - options[index].len());
        for (place, &index) in longest_first.iter().enumerate() {
            let longer = longest_first[..place].iter();
            let taken = longer.filter(|&&other| options[other].starts_with(&options[index]));
            weights[index] =
                (weights[index] - taken.map(|&other| weights[other]).sum::<f64>()).max(0.0);
        }

        let sum: f64 = weights.iter().sum();
        let likeliest = (0..weights.len()).min_by(|&a, &b| weights[b].total_cmp(&weights[a]));
        let probabilities = weights.iter().map(|weight| weight / sum).collect();
        Self { index: likeliest.unwrap_or(0), probabilities }
    }

    /// Rejects options that no model could choose among.
    pub(crate) fn check(options: &[impl AsRef<str>]) -> Result<()> {
        let (count, most) = (options.len(), Self::MAX_OPTIONS);
        if !(1..=most).contains(&count) {
            return Err(Error::invalid(format!("a choice takes 1 to {most} options, not {count}")));
        }
        for (index, option) in options.iter().map(AsRef::as_ref).enumerate() {
            if option.is_empty() || options[..index].iter().any(|other| other.as_ref() == option) {
                let message =
                    format!("option {index} is empty or repeats an earlier one: remove it");
                return Err(Error::invalid(message));
            }
        }
        Ok(())
    }
}

impl PendingChoice {
    pub fn try_finish(&mut self) -> Poll<Result<Choice>> {
        self.scores.try_finish().map_ok(|scores| Choice::new(&self.options, &scores))
    }
}

impl Engine {
    /// Finds how likely the model is to start its reply to `question` with each of the `options`.
    ///
    /// The model does not see the options, so list them in the question, spelt the same way. Reasoning
    /// is turned off, and the request's sampling settings and grammar are ignored.
    ///
    /// # Errors
    ///
    /// As [`generate`](Self::generate); or if there is no option or more than
    /// [`Choice::MAX_OPTIONS`], or one is empty or repeated.
    pub fn choose(
        &self,
        question: impl Into<Request>,
        options: &[impl AsRef<str>],
    ) -> Result<Choice> {
        let PendingChoice { options, scores } = self.start_choice(question.into(), options)?;
        Ok(Choice::new(&options, &scores.wait()?))
    }

    pub(crate) fn start_choice(
        &self,
        question: Request,
        options: &[impl AsRef<str>],
    ) -> Result<PendingChoice> {
        Choice::check(options)?;
        let (question, context, model) =
            (question.never_thinking(), self.context(), &self.tokenizer.0);
        let mut prompt = question.encode(&self.tokenizer, context)?.tokens;
        let is_chat = question.tools(&self.tokenizer).is_some();
        if is_chat {
            prompt.extend(model.answer_opening());
        }
        // An option is tokenized as the start of a text, unless the template already ends in white space.
        let is_fresh =
            is_chat && !model.decode(&prompt[prompt.len() - 1..]).ends_with(char::is_whitespace);
        let encode = |option: &str| {
            prompt_bytes::check_text(&self.tokenizer, option, context)?;
            let tokens = if is_fresh {
                model.encode_plain(option)
            } else {
                model.encode_continuation(option)
            };
            let tokens = tokens.map_err(Error::text)?;
            check_length(tokens.len(), context)?;
            check_length(prompt.len() + tokens.len(), context).map(|()| tokens)
        };
        let options = options.iter().map(|it| encode(it.as_ref())).collect::<Result<Vec<_>>>()?;
        let task = |tokens: &Vec<u32>| {
            let read = [&prompt, &tokens[..tokens.len() - 1]].concat();
            (read, Task::Likelihood { tokens: tokens.clone() })
        };
        let scores = self.submit_all(options.iter().map(task).collect(), Some(&question))?;
        Ok(PendingChoice { options, scores })
    }
}
