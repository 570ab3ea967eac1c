//! One round of k-means in the plane, in two halves with an all-reduce between them.

/// Adds each point, and a count of one, to the totals of its nearest centre.
#[kernel]
pub fn assign(points: &[[f32; 2]], centres: &[[f32; 2]], totals: &[[DeviceAtomicF32; 3]]) {
    let i = thread::index_1d();
    if i < points.len() {
        let [x, y] = points[i];
        let distances = centres.iter().map(|[a, b]| (x - a).powi(2) + (y - b).powi(2));
        if let Some((nearest, _)) = distances.enumerate().min_by(|a, b| a.1.total_cmp(&b.1)) {
            for (total, part) in totals[nearest].iter().zip([x, y, 1.0]) {
                total.fetch_add(part, AtomicOrdering::Relaxed);
            }
        }
    }
}

/// Moves each centre to the mean of its points, and clears the totals for the next round.
#[kernel]
pub fn recentre(totals: &mut [[f32; 3]], centres: &mut [[f32; 2]]) {
    let i = thread::index_1d();
    let [x, y, count] = core::mem::take(&mut totals[i]);
    if count > 0.0 {
        centres[i] = [x / count, y / count];
    }
}
