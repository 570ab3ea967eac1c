//! A fixed set of variants of one kernel, from which a program's own policy picks one for each problem.
//!
//! ```
//! use cuda_host::*;
//! use std::{convert::Infallible, fmt::Error};
//!
//! type Tiling = KernelVariant<&'static str, (), usize>;
//! struct Rows(usize);
//! impl KernelProblem<Tiling> for Rows {
//!     type Rejection = Error;
//!     fn validate(&self, tiling: &Tiling) -> Result<(), Error> {
//!         self.0.is_multiple_of(*tiling.metadata()).then_some(()).ok_or(Error)
//!     }
//! }
//!
//! let family = KernelFamily::try_new("product", 1, [Tiling::new("large", (), 256), Tiling::new("small", (), 64)])?;
//! let mut first = |_, _: &Rows, eligible: &[&Tiling]| Ok::<_, Infallible>(*eligible[0].id());
//! let mut select = |rows, mode| family.select(&Rows(rows), mode, &mut first, &mut NoKernelSelectionCache);
//! assert_eq!(*select(128, SelectionMode::Auto)?.variant().id(), "small");
//! assert!(select(128, SelectionMode::Force("large")).is_err());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

use std::convert::Infallible;
use std::error::Error;
use std::fmt::{self, Debug, Display, Formatter};

/// Names a family in a cache. Raise the revision whenever an earlier choice may no longer be the right one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct KernelFamilyId(&'static str, u32);

impl KernelFamilyId {
    pub const fn name(self) -> &'static str {
        self.0
    }

    pub const fn revision(self) -> u32 {
        self.1
    }
}

impl Display for KernelFamilyId {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        write!(out, "{}@{}", self.0, self.1)
    }
}

/// A member of a family: a lasting name, whatever launches it, and whatever the policy needs to know of it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelVariant<Id, Entry, Meta>(Id, Entry, Meta);

impl<Id, Entry, Meta> KernelVariant<Id, Entry, Meta> {
    pub const fn new(id: Id, entry: Entry, metadata: Meta) -> Self {
        Self(id, entry, metadata)
    }

    pub const fn id(&self) -> &Id {
        &self.0
    }

    pub const fn entry(&self) -> &Entry {
        &self.1
    }

    pub const fn metadata(&self) -> &Meta {
        &self.2
    }

    pub fn into_parts(self) -> (Id, Entry, Meta) {
        (self.0, self.1, self.2)
    }
}

/// Says which variants can serve a problem.
pub trait KernelProblem<Variant> {
    type Rejection: Error + Send + Sync + 'static;
    fn validate(&self, variant: &Variant) -> Result<(), Self::Rejection>;
}

/// Picks one of the variants that can serve a problem. There is at least one, and they are in the family's order.
pub trait KernelSelector<Problem, Variant, Id> {
    type Error: Error + Send + Sync + 'static;
    fn select(&mut self, family: KernelFamilyId, problem: &Problem, eligible: &[&Variant]) -> Result<Id, Self::Error>;
}

impl<Problem, Variant, Id, E, F> KernelSelector<Problem, Variant, Id> for F
where
    E: Error + Send + Sync + 'static,
    F: FnMut(KernelFamilyId, &Problem, &[&Variant]) -> Result<Id, E>,
{
    type Error = E;
    fn select(&mut self, family: KernelFamilyId, problem: &Problem, eligible: &[&Variant]) -> Result<Id, E> {
        self(family, problem, eligible)
    }
}

/// Remembers choices. One that no longer names a variant that can serve its problem is made again.
pub trait KernelSelectionCache<Problem, Id> {
    type Error: Error + Send + Sync + 'static;
    fn lookup(&mut self, family: KernelFamilyId, problem: &Problem) -> Result<Option<Id>, Self::Error>;
    fn store(&mut self, family: KernelFamilyId, problem: &Problem, variant: &Id) -> Result<(), Self::Error>;
}

/// Remembers nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct NoKernelSelectionCache;

impl<Problem, Id> KernelSelectionCache<Problem, Id> for NoKernelSelectionCache {
    type Error = Infallible;
    fn lookup(&mut self, _: KernelFamilyId, _: &Problem) -> Result<Option<Id>, Infallible> {
        Ok(None)
    }

    fn store(&mut self, _: KernelFamilyId, _: &Problem, _: &Id) -> Result<(), Infallible> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectionMode<Id> {
    /// Asks the cache, and then the selector.
    Auto,
    /// Takes this variant, if it can serve the problem.
    Force(Id),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SelectionSource {
    Override,
    Cache,
    Selector,
}

impl Display for SelectionSource {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        out.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Debug, PartialEq, Eq)]
pub struct SelectedVariant<'a, Id, Entry, Meta>(&'a KernelVariant<Id, Entry, Meta>, SelectionSource);

impl<Id, Entry, Meta> Copy for SelectedVariant<'_, Id, Entry, Meta> {}

impl<Id, Entry, Meta> Clone for SelectedVariant<'_, Id, Entry, Meta> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<'a, Id, Entry, Meta> SelectedVariant<'a, Id, Entry, Meta> {
    pub const fn variant(&self) -> &'a KernelVariant<Id, Entry, Meta> {
        self.0
    }

    pub const fn source(&self) -> SelectionSource {
        self.1
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KernelFamilyBuildError {
    EmptyFamily,
    EmptyFamilyName,
    DuplicateVariantId { first_index: usize, duplicate_index: usize },
}

impl Display for KernelFamilyBuildError {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::EmptyFamily => write!(out, "a family of kernels needs a variant"),
            Self::EmptyFamilyName => write!(out, "a family of kernels needs a name"),
            Self::DuplicateVariantId { first_index, duplicate_index } => {
                write!(out, "the variants {first_index} and {duplicate_index} have the same id")
            }
        }
    }
}

impl Error for KernelFamilyBuildError {}

#[derive(Debug, PartialEq, Eq)]
pub enum KernelSelectionError<Id, Rejection, SelectorError, CacheError> {
    UnknownForcedVariant { id: Id },
    IneligibleForcedVariant { id: Id, rejection: Rejection },
    NoEligibleVariants { family: KernelFamilyId, variant_count: usize },
    SelectorFailed(SelectorError),
    SelectorReturnedUnknownVariant { id: Id },
    SelectorReturnedIneligibleVariant { id: Id },
    CacheLookupFailed(CacheError),
    CacheStoreFailed(CacheError),
}

impl<Id: Debug, R: Display, S: Display, C: Display> Display for KernelSelectionError<Id, R, S, C> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::UnknownForcedVariant { id } => write!(out, "the family has no variant {id:?}"),
            Self::IneligibleForcedVariant { id, rejection } => {
                write!(out, "{id:?} cannot serve this problem: {rejection}")
            }
            Self::NoEligibleVariants { family, variant_count } => {
                write!(out, "none of the {variant_count} variants of {family} can serve this problem")
            }
            Self::SelectorFailed(error) => write!(out, "the selector failed: {error}"),
            Self::SelectorReturnedUnknownVariant { id } => {
                write!(out, "the selector chose {id:?}, which the family lacks")
            }
            Self::SelectorReturnedIneligibleVariant { id } => {
                write!(out, "the selector chose {id:?}, which cannot serve this problem")
            }
            Self::CacheLookupFailed(error) => write!(out, "the cache could not be read: {error}"),
            Self::CacheStoreFailed(error) => write!(out, "the cache could not be written: {error}"),
        }
    }
}

impl<Id: Debug, R: Error, S: Error, C: Error> Error for KernelSelectionError<Id, R, S, C> {}

pub type KernelSelectionResult<'a, Id, Entry, Meta, Problem, Selector, Cache> = Result<
    SelectedVariant<'a, Id, Entry, Meta>,
    KernelSelectionError<
        Id,
        <Problem as KernelProblem<KernelVariant<Id, Entry, Meta>>>::Rejection,
        <Selector as KernelSelector<Problem, KernelVariant<Id, Entry, Meta>, Id>>::Error,
        <Cache as KernelSelectionCache<Problem, Id>>::Error,
    >,
>;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct KernelFamily<Id, Entry, Meta, const N: usize>(KernelFamilyId, [KernelVariant<Id, Entry, Meta>; N]);

impl<Id: Eq, Entry, Meta, const N: usize> KernelFamily<Id, Entry, Meta, N> {
    /// Fails unless there is a name and a variant, and no two variants have one id.
    pub fn try_new(
        name: &'static str,
        revision: u32,
        variants: [KernelVariant<Id, Entry, Meta>; N],
    ) -> Result<Self, KernelFamilyBuildError> {
        let mut pairs = (0..N).flat_map(|later| (0..later).map(move |earlier| (earlier, later)));
        match pairs.find(|&(earlier, later)| variants[earlier].0 == variants[later].0) {
            _ if variants.is_empty() => Err(KernelFamilyBuildError::EmptyFamily),
            _ if name.chars().all(char::is_whitespace) => Err(KernelFamilyBuildError::EmptyFamilyName),
            Some((first_index, duplicate_index)) => {
                Err(KernelFamilyBuildError::DuplicateVariantId { first_index, duplicate_index })
            }
            None => Ok(Self(KernelFamilyId(name, revision), variants)),
        }
    }

    pub const fn id(&self) -> KernelFamilyId {
        self.0
    }

    pub const fn variants(&self) -> &[KernelVariant<Id, Entry, Meta>; N] {
        &self.1
    }

    pub fn get(&self, id: &Id) -> Option<&KernelVariant<Id, Entry, Meta>> {
        self.1.iter().find(|variant| variant.id() == id)
    }

    /// Chooses a variant that can serve a problem, whatever the selector or the cache say.
    pub fn select<Problem, Selector, Cache>(
        &self,
        problem: &Problem,
        mode: SelectionMode<Id>,
        selector: &mut Selector,
        cache: &mut Cache,
    ) -> KernelSelectionResult<'_, Id, Entry, Meta, Problem, Selector, Cache>
    where
        Problem: KernelProblem<KernelVariant<Id, Entry, Meta>>,
        Selector: KernelSelector<Problem, KernelVariant<Id, Entry, Meta>, Id>,
        Cache: KernelSelectionCache<Problem, Id>,
    {
        use KernelSelectionError::*;
        if let SelectionMode::Force(id) = mode {
            return match self.get(&id).map(|variant| (variant, problem.validate(variant))) {
                Some((variant, Ok(()))) => Ok(SelectedVariant(variant, SelectionSource::Override)),
                Some((_, Err(rejection))) => Err(IneligibleForcedVariant { id, rejection }),
                None => Err(UnknownForcedVariant { id }),
            };
        }
        let serves = |variant: &&KernelVariant<Id, Entry, Meta>| problem.validate(variant).is_ok();
        let remembered = cache.lookup(self.0, problem).map_err(CacheLookupFailed)?;
        if let Some(variant) = remembered.and_then(|id| self.get(&id)).filter(serves) {
            return Ok(SelectedVariant(variant, SelectionSource::Cache));
        }
        let eligible: Vec<_> = self.1.iter().filter(serves).collect();
        if eligible.is_empty() {
            return Err(NoEligibleVariants { family: self.0, variant_count: N });
        }
        let id = selector.select(self.0, problem, &eligible).map_err(SelectorFailed)?;
        match self.get(&id) {
            Some(variant) if serves(&variant) => {
                cache.store(self.0, problem, &id).map_err(CacheStoreFailed)?;
                Ok(SelectedVariant(variant, SelectionSource::Selector))
            }
            Some(_) => Err(SelectorReturnedIneligibleVariant { id }),
            None => Err(SelectorReturnedUnknownVariant { id }),
        }
    }
}
