//! Random scenario files, drawn from all the worlds and kinds of traffic.

use std::{fmt::Write, time::Duration};

use fastrand::Rng;

use crate::{
    backend::Conditions,
    scenario::{self, Algorithm, values::words},
};

const LENGTH_IN_RTTS: f64 = 3_000.0;
/// Open-loop runs are judged after their first 30 s, and rate limits have bursts of up to 10 s.
const SHORTEST_OPEN_LOOP: f64 = 120.0;
const RATE_LIMIT_LENGTH: f64 = 200.0;
/// That keeps long runs of short requests affordable.
const MAX_OPEN_LOOP_CAPACITY: f64 = 5_000.0;

words!(Kind { Saturated = "saturated", OpenLoop = "open_loop", RateLimit = "rate_limit" });

/// The parts of a scenario file, while they are drawn.
struct Draft {
    rng: Rng,
    traits: Vec<String>,
    targets: Vec<String>,
    backend: String,
    traffic: String,
    seconds: f64,
    callers: usize,
}

pub fn kind_of(number: u64) -> Kind {
    match number % 5 {
        0 | 1 => Kind::Saturated,
        2 | 3 => Kind::OpenLoop,
        _ => Kind::RateLimit,
    }
}

pub fn random_scenario(number: u64, algorithm: Algorithm) -> String {
    let mut draft = Draft {
        rng: Rng::with_seed(number ^ 0x5eed_0000_0000),
        traits: Vec::new(),
        targets: Vec::new(),
        backend: String::new(),
        traffic: String::new(),
        seconds: 0.0,
        callers: 2_500,
    };
    match kind_of(number) {
        Kind::Saturated => draft.saturated(),
        Kind::OpenLoop => draft.open_loop(),
        Kind::RateLimit => draft.rate_limit(),
    }
    let Draft { traits, targets, backend, traffic, seconds, callers, .. } = draft;
    let targets: String = targets.iter().map(|it| format!("    {{ measure = {it} }},\n")).collect();
    format!(
        "description = \"{}\"\nduration = {}\ntargets = [\n{targets}]\n\n[backend]\n{backend}\n\
         [traffic]\n{traffic}callers = {callers}\n\n[limit]\nalgorithm = \"{}\"\nmax = {callers}\n",
        traits.join(", "),
        time(seconds),
        algorithm.word(),
    )
}

fn time(seconds: f64) -> String {
    format!("\"{:.0}us\"", (seconds * 1e6).max(1.0))
}

impl Draft {
    fn uniform(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.rng.f64()
    }

    fn log_uniform(&mut self, low: f64, high: f64) -> f64 {
        low * (high / low).powf(self.rng.f64())
    }

    /// Adds `lines` to the backend's table, and says so in the description.
    fn add(&mut self, description: String, lines: String) {
        self.traits.push(description);
        let _ = writeln!(self.backend, "{lines}");
    }

    fn saturated(&mut self) {
        let (workers, mean) = (self.log_uniform(2.0, 2_000.0), self.log_uniform(0.001, 30.0));
        self.seconds = LENGTH_IN_RTTS * mean;
        let workers = self.world(workers, mean, false);
        self.clients(workers, mean);
        self.targets.push("\"goodput_vs_expert\", at_least = 0.85".into());
        self.targets.push("\"latency_vs_expert\", at_most = 1.35".into());
    }

    fn open_loop(&mut self) {
        let mean = self.log_uniform(0.002, 10.0);
        let workers = self.log_uniform(2.0, (MAX_OPEN_LOOP_CAPACITY * mean).min(500.0));
        self.seconds = (LENGTH_IN_RTTS * mean).max(SHORTEST_OPEN_LOOP);
        let workers = self.world(workers, mean, true);
        self.clients(workers, 0.0);

        // The load is that of the busiest moment, but for fan-outs.
        let load = self.uniform(0.1, 0.9);
        let mut rate = load * self.lowest_capacity();
        self.traits.push(format!("{:.0}% busy", 100.0 * load));
        let every = self.log_uniform(30.0, 300.0) * mean;
        match self.rng.u8(..4) {
            0 => {
                let size = (self.uniform(0.1, 0.5) * rate * every).min(4.0 * workers as f64).ceil();
                rate -= (size / every).min(rate / 2.0);
                self.traits.push(format!("fan-outs of {size}"));
                let _ = writeln!(
                    self.traffic,
                    "fan_out = {{ every = {}, size = {size} }}",
                    time(every)
                );
            }
            1 => {
                let (factor, length) = (self.uniform(2.0, 6.0), self.uniform(0.05, 0.3) * every);
                rate /= factor;
                self.traits.push(format!("surges of x{factor:.1}"));
                let (every, length) = (time(every), time(length));
                let _ = writeln!(
                    self.traffic,
                    "surges = {{ every = {every}, length = {length}, factor = {factor:.2} }}"
                );
            }
            _ => {}
        }
        let _ = writeln!(self.traffic, "pattern = \"poisson\"\nrate = \"{rate:.6}/s\"");
        self.targets.push("\"time_vs_unlimited\", from = \"30s\", at_most = 1.1".into());
        self.targets.push("\"p99_vs_unlimited\", from = \"30s\", at_most = 1.25".into());
    }

    fn rate_limit(&mut self) {
        let (rate, mean) = (self.log_uniform(5.0, 5_000.0), self.log_uniform(0.001, 0.2));
        let (burst, sigma) = (self.log_uniform(1.0, 10.0 * rate).round(), self.uniform(0.0, 0.6));
        self.seconds = RATE_LIMIT_LENGTH;
        let refusal = self.uniform(0.1, 1.0);
        self.add(
            format!("{mean:.3} s, refusals in {:.0}%", 100.0 * refusal),
            format!(
                "when_busy = \"ignore\"\nlatency = {}\nsigma = {sigma:.2}\nrefusal_time = {refusal:.2}",
                time(mean)
            ),
        );
        let (description, shape) = if self.rng.u8(..3) == 0 {
            (format!("windows of {burst}"), format!("window = {}", time(burst / rate)))
        } else {
            (format!("bursts of {burst}"), format!("burst = {burst}"))
        };
        self.add(
            format!("{rate:.0}/s in {description}"),
            format!("rate_limit = {{ rate = \"{rate:.3}/s\", {shape} }}"),
        );
        self.targets.push("\"goodput\", at_least = 0.8".into());
        self.targets.push("\"refused\", at_most = 0.1".into());
        self.targets.push("\"drain\", at_most = 3".into());
    }

    /// Draws a backend with about this many workers and this service time. Returns the workers.
    fn world(&mut self, workers: f64, mean: f64, may_be_endless: bool) -> usize {
        let mut replicas = 1.0;
        // A batch's steps are a fiftieth of a request, which must be long enough to simulate.
        match self.rng.u8(..10) {
            0 | 1 if workers >= 4.0 => {
                replicas = self.log_uniform(2.0, (workers / 2.0).min(32.0)).round();
                self.add(format!("{replicas} replicas"), format!("replicas = {replicas}"));
                if self.rng.bool() {
                    let factor = self.uniform(1.2, 3.0);
                    self.add(
                        format!("one x{factor:.1} slower"),
                        format!("slow_replica = {factor:.2}"),
                    );
                }
            }
            2 | 3 if mean >= 0.02 => {
                let (step, slowdown) = (mean / 50.0, self.log_uniform(0.3, 6.0));
                let (step, per_request) = (time(step), time(slowdown * step / workers));
                self.add(
                    format!("batching, x{:.1} when full", 1.0 + slowdown),
                    format!("batching = {{ step = {step}, per_request = {per_request} }}"),
                );
            }
            4 => self.add("shared CPU".into(), "when_busy = \"share\"".into()),
            5 if may_be_endless => self.add("endless".into(), "when_busy = \"ignore\"".into()),
            5 => self.add("sheds".into(), "when_busy = \"shed\"".into()),
            _ => {}
        }
        let each = (workers / replicas).round();
        let workers = (each * replicas) as usize;
        self.callers = (8 * workers).max(1_000);
        self.add(format!("{workers} workers, {mean:.3} s"), format!("workers = {each}"));
        self.service_times(mean);
        self.disturbances(each, mean);
        workers
    }

    fn service_times(&mut self, mean: f64) {
        match self.rng.u8(..6) {
            0 => self.add(
                "exponential".into(),
                format!("latency = {}\ndistribution = \"exponential\"", time(mean)),
            ),
            kind @ (1 | 2) => {
                let (share, factor) = (self.uniform(0.02, 0.3), self.uniform(3.0, 30.0));
                let fast = mean / (1.0 + share * (factor - 1.0));
                let (to, every) =
                    (self.uniform(0.3, 0.9), time(self.log_uniform(200.0, 1_000.0) * mean));
                let (flips, then) = match kind {
                    1 => (
                        format!(", flips = {{ to = {to:.2}, every = {every} }}"),
                        format!(" or {:.0}%", 100.0 * to),
                    ),
                    _ => Default::default(),
                };
                self.add(
                    format!("{:.0}%{then} are x{factor:.0} slower", 100.0 * share),
                    format!(
                        "latency = {}\nslow = {{ share = {share:.3}, latency = {}{flips} }}",
                        time(fast),
                        time(factor * fast)
                    ),
                );
            }
            _ => {
                let sigma = self.rng.f64();
                self.add(
                    format!("sigma {sigma:.2}"),
                    format!("latency = {}\nsigma = {sigma:.2}", time(mean)),
                );
            }
        }
    }

    /// Each comes with one chance in six, but errors with one in three.
    fn disturbances(&mut self, workers: f64, mean: f64) {
        if self.rng.u8(..6) == 0 {
            let (factor, every) =
                (self.uniform(1.3, 2.0), time(self.log_uniform(100.0, 1_000.0) * mean));
            self.add(
                format!("drift x{factor:.1}"),
                format!("drift = {{ factor = {factor:.2}, every = {every} }}"),
            );
        }
        if self.rng.u8(..6) == 0 {
            let (hits, latency) = (self.uniform(0.3, 0.8), time(mean / 20.0));
            self.add(
                format!("{:.0}% cached", 100.0 * hits),
                format!("cache = {{ hits = {hits:.2}, latency = {latency} }}"),
            );
        }
        if self.rng.u8(..6) == 0 {
            let every = self.log_uniform(100.0, 1_000.0) * mean;
            let length = time(self.uniform(0.01, 0.05) * every);
            self.add(
                "pauses".into(),
                format!("pauses = {{ every = {}, length = {length} }}", time(every)),
            );
        }
        if self.rng.u8(..6) == 0 {
            let headers = if self.rng.bool() { "before_queue" } else { "after_queue" };
            self.add(
                "streams".into(),
                format!("stream = {{ headers = \"{headers}\", first_data = 0.05 }}"),
            );
        }
        if self.rng.u8(..6) == 0 && self.seconds > 300.0 {
            self.add(
                "autoscaler".into(),
                format!("autoscale = {{ max_workers = {} }}", 2.0 * workers),
            );
        }
        if self.rng.u8(..3) == 0 {
            let errors = self.uniform(0.0, 0.05);
            self.add(format!("{:.1}% errors", 100.0 * errors), format!("errors = {errors:.4}"));
        }
    }

    fn clients(&mut self, workers: usize, mean: f64) {
        // With more clients than workers, even a limit of 1 each is a standing queue.
        if self.rng.u8(..3) == 0 {
            let clients = self.rng.usize(2..=workers.clamp(2, 16));
            let join_every = (self.uniform(0.0, 20.0) * mean * 1e6).round();
            self.traits.push(format!("{clients} clients"));
            let _ = writeln!(self.traffic, "clients = {clients}\njoin_every = \"{join_every}us\"");
        }
    }

    /// In requests a second, with the drift at its worst.
    fn lowest_capacity(&self) -> f64 {
        let mut backend: scenario::Backend =
            toml::from_str(&self.backend).expect("it was drawn valid");
        let drift = backend.drift.take().map_or(1.0, |it| it.factor.0);
        let flipped_at = backend.slow.and_then(|it| it.flips).map(|it| it.every.0);
        let (from, moment) = (flipped_at.unwrap_or_default(), Duration::from_millis(1));
        Conditions::total_capacity(&backend, from, from + moment) / moment.as_secs_f64() / drift
    }
}
