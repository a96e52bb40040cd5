//! Runs a language model in this process. examples/generate.rs shows how.
//!
//! Options gain fields over time, so start from `default()` and set those that you need.
#![warn(missing_docs)]

mod call;

use std::{fmt, marker::PhantomData};

use call::{Call, Event};
use serde::Serialize;
use serde_json::json;

/// What zq could not do, and why.
#[derive(Debug, Clone)]
pub struct Error(String);

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

impl From<serde_json::Error> for Error {
    fn from(error: serde_json::Error) -> Self {
        Self(format!("libzq's answer is not of this release: {error}"))
    }
}

/// How to open a model.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Options {
    /// "cpu", "cuda" or "cuda:N"; `None` takes a GPU if one works.
    pub device: Option<String>,
    /// A mix such as "Q4_K_M" that a model in floats is rounded to first.
    pub quantization: Option<String>,
    /// The most tokens of a prompt and its answer; 0 means what the model was trained on.
    pub context: u32,
    /// 0 means all processors.
    pub threads: u32,
    /// Makes `embed` cut a text that is longer than the model reads, which is otherwise an error.
    pub truncate: bool,
}

/// How to answer. Zero turns a field off, so the default takes the likeliest tokens.
#[derive(Debug, Clone, Default, Serialize)]
#[non_exhaustive]
pub struct Sampling {
    /// The most tokens in the answer.
    pub max_tokens: u32,
    /// Divides the logits.
    pub temperature: f64,
    /// Keeps this many of the likeliest tokens.
    pub top_k: u32,
    /// Keeps the likeliest tokens that hold this share of the probability.
    pub top_p: f64,
    /// Keeps the tokens at least this fraction as likely as the likeliest.
    pub min_p: f64,
    /// Above 1, recent tokens become less likely.
    pub repeat_penalty: f64,
    /// `None` means a random one.
    pub seed: Option<u64>,
    /// Texts that end the answer, and are left out of it.
    pub stop: Vec<String>,
    /// Continues the prompt as it is, without the chat template.
    pub raw: bool,
    /// Leaves the model's reasoning in the answer, with its markers.
    pub raw_reasoning: bool,
    /// Takes each setting that is zero from the model, and else from llama.cpp's defaults.
    pub model_sampling: bool,
}

/// An open model. Threads may share one.
#[derive(Debug)]
pub struct Model(u64);

impl Model {
    /// Loads a GGUF file, a checkpoint folder or a hub id.
    pub fn open(name: &str, options: &Options) -> Result<Self, Error> {
        let request = json!({"do": "open", "name": name, "options": options});
        Call::start(request).finish().map(Self)
    }

    /// Answers a prompt, as a user's turn if the model has a chat template.
    pub fn generate(&self, prompt: &str, sampling: &Sampling) -> Pieces<'_> {
        let request =
            json!({"do": "generate", "model": self.0, "text": prompt, "options": sampling});
        Pieces(Some(Call::start(request)), PhantomData)
    }

    /// Returns a text's embedding, of length 1.
    pub fn embed(&self, text: &str) -> Result<Vec<f32>, Error> {
        Call::start(json!({"do": "embed", "model": self.0, "text": text})).finish()
    }
}

impl Drop for Model {
    fn drop(&mut self) {
        // Its files were only read, so an error loses nothing.
        let _ = Call::start(json!({"do": "close", "model": self.0})).finish::<bool>();
    }
}

/// An answer as it comes. An error is the last item. Dropping it stops the work.
pub struct Pieces<'a>(Option<Call>, PhantomData<&'a Model>);

impl Iterator for Pieces<'_> {
    type Item = Result<String, Error>;

    fn next(&mut self) -> Option<Self::Item> {
        match self.0.as_mut()?.next() {
            Ok(Event::Piece(piece)) => Some(Ok(piece)),
            last => {
                self.0 = None;
                last.err().map(Err)
            }
        }
    }
}
