//! Interleaved rounds, and their summary.

/// The nanoseconds that one side took in each round.
#[derive(Clone, Default)]
pub(crate) struct Times(Vec<f64>);

impl Times {
    pub(crate) fn push(&mut self, nanoseconds: f64) {
        self.0.push(nanoseconds);
    }
}

/// Each round runs every side once, starting with another side each time.
pub(crate) fn interleaved(rounds: usize, sides: usize) -> impl Iterator<Item = usize> {
    (0..rounds).flat_map(move |round| (0..sides).map(move |turn| (round + turn) % sides))
}

/// Prints both medians, and the median and quartiles of the rounds' ratios.
pub(crate) fn report(work: &str, (a_name, a): (&str, &Times), (b_name, b): (&str, &Times)) {
    let [low, ratio, high] = quartiles(a.0.iter().zip(&b.0).map(|(a, b)| a / b).collect());
    let [a, b] = [a, b].map(|times| quartiles(times.0.clone())[1] / 1000.0);
    println!(
        "{work:<34} {a_name} {a:.2} µs / {b_name} {b:.2} µs = {ratio:.2} ({low:.2} to {high:.2})"
    );
}

fn quartiles(mut values: Vec<f64>) -> [f64; 3] {
    values.sort_by(f64::total_cmp);
    [1, 2, 3].map(|quarter| values[(values.len() - 1) * quarter / 4])
}
