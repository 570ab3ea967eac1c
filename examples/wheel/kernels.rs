use core::iter::Sum;
use core::ops::Mul;

#[kernel]
pub fn convolve<T: Copy + Mul<Output = T> + Sum>(signal: &[T], taps: &[T], out: &mut [T]) {
    let i = thread::index_1d().get();
    if i < out.len() {
        out[i] = taps.iter().zip(signal[..=i].iter().rev()).map(|(&tap, &sample)| tap * sample).sum();
    }
}
