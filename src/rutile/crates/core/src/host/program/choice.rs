//! Which of a kernel's compiled code runs on a device. `docs/bundles.md` has the rule, which every host follows.

/// What the choice needs to know of one piece of code.
pub struct Candidate<'a> {
    pub target: &'a str,
    pub variant: &'a str,
    /// Static and dynamic together.
    pub shared_bytes: u32,
    pub is_specific: bool,
    pub has_descriptors: bool,
}

impl Candidate<'_> {
    /// Ranks the code as a stand-in for a variant. A higher rank is better, and `None` means that it cannot stand in.
    pub fn likeness(&self, variant: &str) -> Option<usize> {
        if self.has_descriptors && variant.contains("tma=0") {
            return None;
        }
        let unscheduled = variant.split_once('+').map_or(variant, |(start, _)| start);
        ["general", unscheduled, variant].iter().rposition(|name| *name == self.variant)
    }

    /// Gives the code's architecture, if a GPU of this compute capability has its instructions.
    pub fn architecture_for(&self, capability: u32) -> Option<u32> {
        let number = self.target.strip_prefix("sm_")?.parse().ok()?;
        (if self.is_specific { number == capability } else { number <= capability }).then_some(number)
    }

    /// Ranks the code for a GPU: by its variant first, and then by its architecture.
    pub fn rank_on_gpu(&self, variant: &str, capability: u32, max_shared_bytes: u32) -> Option<(usize, u32)> {
        let architecture = self.architecture_for(capability).filter(|_| self.shared_bytes <= max_shared_bytes)?;
        Some((self.likeness(variant)?, architecture))
    }

    /// Ranks the code for a Vulkan device: by its variant first, and then by how much of the device it may use.
    pub fn rank_on_vulkan(&self, variant: &str, device: &str, max_shared_bytes: u32) -> Option<(usize, u32)> {
        let likeness = self.likeness(variant).filter(|_| self.shared_bytes <= max_shared_bytes)?;
        if self.target == "vulkan" || self.target == device {
            return Some((likeness, if self.target == device { u32::MAX } else { 0 }));
        }
        let (needs, has) = (VulkanTarget::parse(self.target)?, VulkanTarget::parse(device)?);
        let runs = [0, has.subgroup_size].contains(&needs.subgroup_size)
            && needs.push_bytes <= has.push_bytes
            && needs.features & !has.features == 0
            && needs.matrices.iter().all(|matrix| has.matrices.contains(matrix));
        runs.then(|| {
            (likeness, (needs.matrices.len() as u32) << 16 | needs.subgroup_size << 8 | needs.features.count_ones())
        })
    }
}

/// What the name of a Vulkan target spells. `bundle/vulkan.py` describes it.
struct VulkanTarget<'a> {
    subgroup_size: u32,
    push_bytes: u32,
    features: u128,
    /// Each product's shape and types.
    matrices: Vec<(&'a str, &'a str)>,
}

impl<'a> VulkanTarget<'a> {
    fn parse(name: &'a str) -> Option<Self> {
        let mut parts = name.strip_prefix("vulkan-")?.split('-');
        Some(Self {
            subgroup_size: parts.next()?.parse().ok()?,
            push_bytes: parts.nth(1)?.parse().ok()?,
            features: u128::from_str_radix(parts.next()?, 16).ok()?,
            matrices: (parts.filter_map(|part| part.split_once('_')))
                .flat_map(|(shape, kinds)| kinds.split('_').map(move |kind| (shape, kind)))
                .collect(),
        })
    }
}
