//! Functions that the CUDA C++ kernel of `simulate.cu` calls.

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Particle {
    pub height: f32,
    pub speed: f32,
    pub material: u8,
}

#[device]
pub fn fall(particle: Particle, seconds: f32) -> Particle {
    let speed = particle.speed - 9.75 * seconds;
    Particle { height: particle.height + speed * seconds, speed, ..particle }
}

/// Says whether it hit the ground. The index is checked, as in any Rust.
#[device]
pub fn bounce(particle: &mut Particle, elasticity: &[f32]) -> bool {
    let has_hit = particle.height < 0.0;
    if has_hit {
        particle.height = 0.0;
        particle.speed *= -elasticity[usize::from(particle.material)];
    }
    has_hit
}
