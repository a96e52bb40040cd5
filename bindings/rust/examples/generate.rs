//! cargo run --example generate -- HuggingFaceTB/SmolLM2-135M-Instruct "Why is the sky blue?"
use std::{env, error::Error, io::Write};

fn main() -> Result<(), Box<dyn Error>> {
    let [name, prompt] = &env::args().skip(1).collect::<Vec<_>>()[..] else {
        return Err("give a model and a prompt".into());
    };
    let model = zq::Model::open(name, &zq::Options::default())?;
    let mut sampling = zq::Sampling::default();
    sampling.max_tokens = 64;
    for piece in model.generate(prompt, &sampling) {
        print!("{}", piece?);
        std::io::stdout().flush()?;
    }
    println!();
    Ok(())
}
