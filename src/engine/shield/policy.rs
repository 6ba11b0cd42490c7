//! What a namespace does with a read or a write. These functions only decide: they take no lock,
//! read no clock and start no load.

/// How far a copy is from being true.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(in crate::engine) enum Age {
    Fresh,
    /// Fresh, but worth reloading now if it is hot.
    Ageing,
    /// Served at once, and reloaded in the background.
    Stale,
    /// Served only if loading it again fails.
    LastResort,
    /// From before a gap in the feed, so its row may have changed unseen.
    Unwatched,
}

/// Whether memory is known to hold every change from before a request arrived.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Proof {
    /// It is, or the namespace promises no such thing for this answer.
    Given,
    /// The feed can still show it.
    Pending,
    /// The feed is broken or behind.
    Lacking,
}

/// What a load of the key has to offer a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum LoadState {
    None,
    Running,
    /// It asked the source after the request arrived, so its answer needs no proof.
    Answered {
        is_kept: bool,
    },
    /// It failed or was shed, or the request cannot wait for it.
    Failed,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Hit {
    pub(super) age: Age,
    pub(super) is_hot: bool,
    pub(super) is_pinned: bool,
    /// The namespace lets this copy stand in for a load that failed.
    pub(super) may_outlast_failure: bool,
    pub(super) proof: Proof,
    pub(super) load: LoadState,
}

/// What says, without asking the source, that an id has no row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Denial {
    NullEntry,
    KeyType,
    Filter,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Decision {
    Serve,
    /// Serves the copy, and has it loaded again in the background.
    ServeAndRefresh,
    /// Serves the copy in place of a load that failed.
    ServeOld,
    /// Serves what the load found, which memory does not hold.
    ServeAnswer,
    Deny(Denial),
    AwaitFeed,
    /// Joins the running load, or starts one.
    AwaitLoad,
    Fail,
}

#[inline]
pub(super) fn on_hit(hit: Hit) -> Decision {
    let is_too_old = hit.age == Age::Unwatched || (hit.age == Age::LastResort && !hit.is_pinned);
    match (hit.load, hit.proof) {
        (LoadState::Answered { is_kept: true }, _) => Decision::Serve,
        (LoadState::Answered { is_kept: false }, _) => Decision::ServeAnswer,
        (_, Proof::Pending) if !is_too_old => Decision::AwaitFeed,
        (_, Proof::Given) if !is_too_old => match hit.age {
            Age::Fresh => Decision::Serve,
            Age::Ageing if !hit.is_hot => Decision::Serve,
            _ => Decision::ServeAndRefresh,
        },
        (LoadState::Failed, _) if hit.may_outlast_failure => Decision::ServeOld,
        (LoadState::Failed, _) => Decision::Fail,
        (LoadState::None | LoadState::Running, _) => Decision::AwaitLoad,
    }
}

#[inline]
pub(super) fn on_miss(denial: Option<Denial>, proof: Proof, load: LoadState) -> Decision {
    match (load, denial, proof) {
        (LoadState::Answered { .. }, ..) => Decision::ServeAnswer,
        (_, Some(_), Proof::Pending) => Decision::AwaitFeed,
        // No query could be written for such an id.
        (_, Some(denial @ Denial::KeyType), _) | (_, Some(denial), Proof::Given) => {
            Decision::Deny(denial)
        }
        (LoadState::Failed, ..) => Decision::Fail,
        (LoadState::None | LoadState::Running, ..) => Decision::AwaitLoad,
    }
}

/// Where a namespace's values come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Filler {
    /// Clients, whose keys are owned.
    Clients,
    Source {
        is_strong: bool,
    },
    /// Clients again, whose keys are copies that the feed deletes.
    Application,
}

/// What a client does to a key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Write {
    /// The outcome depends on what the key holds.
    Edit,
    SetCollection,
    SetText {
        /// The source could have given this value.
        fits_shape: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum WriteDecision {
    Keep,
    /// The write only tells that the row has changed.
    Invalidate,
    Refuse,
}

#[inline]
pub(super) fn on_write(filler: Filler, write: Write) -> WriteDecision {
    match (filler, write) {
        (Filler::Clients | Filler::Application, _) => WriteDecision::Keep,
        (Filler::Source { .. }, Write::Edit | Write::SetCollection) => WriteDecision::Refuse,
        (Filler::Source { is_strong: false }, Write::SetText { fits_shape: true }) => {
            WriteDecision::Keep
        }
        (Filler::Source { .. }, Write::SetText { .. }) => WriteDecision::Invalidate,
    }
}

#[cfg(test)]
mod tests {
    use super::{Age::*, Decision::*, Proof::*, *};

    const KEPT: LoadState = LoadState::Answered { is_kept: true };
    const UNKEPT: LoadState = LoadState::Answered { is_kept: false };
    const IDLE: LoadState = LoadState::None;

    #[test]
    fn a_hit() {
        let hit = |age, proof, load| Hit {
            age,
            is_hot: false,
            is_pinned: false,
            may_outlast_failure: true,
            proof,
            load,
        };
        let strictly = |hit| Hit { may_outlast_failure: false, ..hit };
        for (hit, expected) in [
            (hit(Fresh, Given, IDLE), Serve),
            (hit(Fresh, Given, LoadState::Failed), Serve),
            (hit(Ageing, Given, IDLE), Serve),
            (Hit { is_hot: true, ..hit(Ageing, Given, IDLE) }, ServeAndRefresh),
            (hit(Stale, Given, LoadState::Running), ServeAndRefresh),
            (hit(LastResort, Given, IDLE), AwaitLoad),
            (hit(LastResort, Given, LoadState::Failed), ServeOld),
            (Hit { is_pinned: true, ..hit(LastResort, Given, IDLE) }, ServeAndRefresh),
            (Hit { is_pinned: true, ..hit(Unwatched, Given, IDLE) }, AwaitLoad),
            (hit(Unwatched, Given, LoadState::Failed), ServeOld),
            (strictly(hit(Unwatched, Given, LoadState::Failed)), Fail),
            (hit(Unwatched, Pending, IDLE), AwaitLoad),
            (hit(Unwatched, Given, UNKEPT), ServeAnswer),
            (hit(Fresh, Pending, IDLE), AwaitFeed),
            (hit(Fresh, Lacking, IDLE), AwaitLoad),
            (strictly(hit(Fresh, Lacking, LoadState::Failed)), Fail),
            (hit(Fresh, Lacking, KEPT), Serve),
        ] {
            assert_eq!(on_hit(hit), expected, "{hit:?}");
        }
    }

    #[test]
    fn a_miss() {
        use Denial::*;
        for (denial, proof, load, expected) in [
            (None, Given, IDLE, AwaitLoad),
            (None, Pending, LoadState::Running, AwaitLoad),
            (None, Given, LoadState::Failed, Fail),
            (None, Lacking, UNKEPT, ServeAnswer),
            (Some(Filter), Given, IDLE, Deny(Filter)),
            (Some(Filter), Pending, IDLE, AwaitFeed),
            (Some(Filter), Lacking, IDLE, AwaitLoad),
            (Some(Filter), Lacking, LoadState::Failed, Fail),
            (Some(NullEntry), Given, LoadState::Running, Deny(NullEntry)),
            (Some(NullEntry), Lacking, IDLE, AwaitLoad),
            (Some(NullEntry), Pending, KEPT, ServeAnswer),
            (Some(KeyType), Pending, IDLE, AwaitFeed),
            (Some(KeyType), Lacking, IDLE, Deny(KeyType)),
        ] {
            assert_eq!(on_miss(denial, proof, load), expected, "{denial:?} {proof:?} {load:?}");
        }
    }

    #[test]
    fn a_write() {
        use WriteDecision::*;
        let [usual, strong] = [false, true].map(|is_strong| Filler::Source { is_strong });
        let [misfit, text] = [false, true].map(|fits_shape| Write::SetText { fits_shape });
        for (filler, write, expected) in [
            (Filler::Clients, Write::Edit, Keep),
            (Filler::Application, Write::Edit, Keep),
            (Filler::Application, Write::SetCollection, Keep),
            (usual, Write::Edit, Refuse),
            (usual, Write::SetCollection, Refuse),
            (usual, text, Keep),
            (usual, misfit, Invalidate),
            (strong, text, Invalidate),
        ] {
            assert_eq!(on_write(filler, write), expected, "{filler:?} {write:?}");
        }
    }
}
