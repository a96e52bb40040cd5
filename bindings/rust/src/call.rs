//! One call into libzq, and all the unsafe code. cmd/libzq/zq.h has the contracts.
use std::ffi::{CStr, CString, c_char};

use serde_json::Value;

use crate::Error;

unsafe extern "C" {
    fn zq_start(request: *const c_char) -> u64;
    safe fn zq_next(call: u64, milliseconds: i32) -> *mut c_char;
    safe fn zq_end(call: u64);
    fn zq_free(event: *mut c_char);
}

pub enum Event {
    Piece(String),
    Result(Value),
}

/// Dropping it cancels the work.
pub struct Call(u64);

impl Call {
    pub fn start(request: Value) -> Self {
        let text = CString::new(request.to_string()).expect("JSON escapes NUL");
        // SAFETY: the text ends in NUL, and is copied before the function returns.
        Self(unsafe { zq_start(text.as_ptr()) })
    }

    /// Waits for the next event, and passes over those of progress.
    pub fn next(&mut self) -> Result<Event, Error> {
        loop {
            let text = zq_next(self.0, -1);
            // SAFETY: without a time limit there is always a text, which is ours to free.
            let mut event: Value = unsafe {
                let parsed = serde_json::from_slice(CStr::from_ptr(text).to_bytes());
                zq_free(text);
                parsed?
            };
            if let Some(message) = event["error"].as_str() {
                return Err(Error(message.into()));
            } else if let Some(piece) = event["piece"].as_str() {
                return Ok(Event::Piece(piece.into()));
            } else if let Some(result) = event.get_mut("result") {
                return Ok(Event::Result(result.take()));
            }
        }
    }

    pub fn finish<T: serde::de::DeserializeOwned>(mut self) -> Result<T, Error> {
        loop {
            if let Event::Result(value) = self.next()? {
                return Ok(serde_json::from_value(value)?);
            }
        }
    }
}

impl Drop for Call {
    fn drop(&mut self) {
        zq_end(self.0);
    }
}
