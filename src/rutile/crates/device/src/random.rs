//! Counter-based random numbers: Philox 4x32 with 10 rounds (Salmon, Moraes, Dror and Shaw, 2011).
//!
//! A draw depends only on the seed, the stream and how many draws came before, so results do not depend on the launch
//! shape or the device. Give each thread its own stream: `Rng::new(seed, thread::index_1d().get() as u64)`.

unsafe extern "C" {
    safe fn logf(x: f32) -> f32;
    safe fn sqrtf(x: f32) -> f32;
    safe fn cosf(x: f32) -> f32;
    safe fn log(x: f64) -> f64;
    safe fn sqrt(x: f64) -> f64;
    safe fn cos(x: f64) -> f64;
}

/// The four random words that belong to a counter and a key.
pub fn philox(mut counter: [u32; 4], mut key: [u32; 2]) -> [u32; 4] {
    for _ in 0..10 {
        let [a, b, c, d] = counter;
        let (first, second) = (u64::from(a) * 0xD251_1F53, u64::from(c) * 0xCD9E_8D57);
        counter = [(second >> 32) as u32 ^ b ^ key[0], second as u32, (first >> 32) as u32 ^ d ^ key[1], first as u32];
        key = [key[0].wrapping_add(0x9E37_79B9), key[1].wrapping_add(0xBB67_AE85)];
    }
    counter
}

/// One stream of random numbers.
#[derive(Clone, Debug)]
pub struct Rng {
    seed: u64,
    stream: u64,
    /// How many words have been drawn.
    position: u64,
    /// The rest of the current four words, next first. They are shifted, not indexed, to stay in registers.
    words: [u32; 4],
}

impl Rng {
    pub fn new(seed: u64, stream: u64) -> Self {
        Self { seed, stream, position: 0, words: [0; 4] }
    }

    pub fn next_u32(&mut self) -> u32 {
        if self.position.is_multiple_of(4) {
            let halves = |value: u64| [value as u32, (value >> 32) as u32];
            let ([a, b], [c, d]) = (halves(self.position / 4), halves(self.stream));
            self.words = philox([a, b, c, d], halves(self.seed));
        }
        let [next, a, b, c] = self.words;
        self.words = [a, b, c, 0];
        self.position += 1;
        next
    }

    pub fn next_u64(&mut self) -> u64 {
        u64::from(self.next_u32()) | u64::from(self.next_u32()) << 32
    }

    /// Uniform in `[0, 1)`.
    pub fn uniform(&mut self) -> f32 {
        (self.next_u32() >> 8) as f32 / (1u32 << 24) as f32
    }

    /// Uniform in `[0, 1)`.
    pub fn uniform_f64(&mut self) -> f64 {
        (self.next_u64() >> 11) as f64 / (1u64 << 53) as f64
    }

    /// Normal, with mean 0 and variance 1, from two uniform draws by the Box-Muller transform.
    pub fn normal(&mut self) -> f32 {
        sqrtf(-2.0 * logf(1.0 - self.uniform())) * cosf(core::f32::consts::TAU * self.uniform())
    }

    /// As [`Self::normal`].
    pub fn normal_f64(&mut self) -> f64 {
        sqrt(-2.0 * log(1.0 - self.uniform_f64())) * cos(core::f64::consts::TAU * self.uniform_f64())
    }
}
