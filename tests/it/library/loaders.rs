//! Loaders that run in their caller's task, and what all loaders promise about the number of loads.

use std::{
    cell::{Cell, RefCell},
    future::pending,
    sync::{
        Arc,
        atomic::{AtomicU32, Ordering::SeqCst},
    },
    time::Duration,
};

use futures_util::future::join_all;
use seawall::{BoxError, Bytes, Cache, Error, Loaded, Namespace, Source, Typed};
use tokio::time::{Instant, advance, sleep, timeout};

use super::HOUR;

const SECOND: Duration = Duration::from_secs(1);

#[derive(Clone, Debug, thiserror::Error)]
enum AppError {
    #[error("forbidden for {0}")]
    Forbidden(u8),
    #[error(transparent)]
    Cache(#[from] Error),
}

async fn open(policy: Namespace) -> (Cache, Typed<u8, u8>) {
    let cache = Cache::builder().namespace(policy.jitter(0.0)).open().await.unwrap();
    let typed = cache.typed("t:");
    (cache, typed)
}

/// Counts its calls, and answers after a second.
#[derive(Clone, Default)]
struct Backend(Arc<AtomicU32>);

impl Backend {
    fn answer<T: Send>(&self, answer: T) -> impl Future<Output = T> + Send + use<T> {
        self.0.fetch_add(1, SeqCst);
        async {
            sleep(SECOND).await;
            answer
        }
    }

    /// Since it was last asked this.
    fn calls(&self) -> u32 {
        self.0.swap(0, SeqCst)
    }
}

#[tokio::test(start_paused = true)]
async fn a_loader_borrows_and_sees_its_callers_task() {
    tokio::task_local!(static TENANT: u8);
    let (_, typed) = open(Namespace::new("")).await;
    let work = async move {
        let mut log = Vec::new();
        let loader = async || {
            sleep(SECOND).await;
            log.push("loaded");
            Ok::<_, std::io::Error>(TENANT.get())
        };
        let value = typed.get_or_insert_with(&1, loader).await.unwrap();
        let many =
            typed.get_many_or_load([1, 2], async |ids| Ok::<_, Error>([(ids[0], TENANT.get())]));
        (value, many.await.unwrap(), log)
    };
    let outcome = tokio::spawn(TENANT.scope(7, work)).await.unwrap();
    assert_eq!(outcome, (7, vec![Some(7); 2], vec!["loaded"]));
}

#[tokio::test(start_paused = true)]
async fn one_failure_reaches_all_who_waited_as_their_own_type() {
    let (_, typed) = open(Namespace::new("")).await;
    for (typed, is_cloned) in [(typed.clone(), false), (typed.share_errors::<AppError>(), true)] {
        let backend = Backend::default();
        let callers = (0..20).map(|id| {
            let backend = &backend;
            typed.get_or_load(&1, move || backend.answer(Err(AppError::Forbidden(id))))
        });
        for (id, outcome) in join_all(callers).await.into_iter().enumerate() {
            let error = outcome.unwrap_err();
            assert_eq!(matches!(error, AppError::Forbidden(0)), id == 0 || is_cloned);
            assert!(error.to_string().contains("forbidden for 0"), "{error}");
        }
        assert_eq!(backend.calls(), 1);
    }
}

#[tokio::test(start_paused = true)]
async fn one_waiter_takes_over_from_a_cancelled_caller() {
    let ((_, typed), backend) = (open(Namespace::new("")).await, Backend::default());
    let started = Instant::now();
    let first = timeout(SECOND, typed.get_or_load(&1, pending::<Result<_, Error>>));
    let others = (0..20).map(|_| typed.get_or_load(&1, || backend.answer(Ok::<_, Error>(Some(5)))));
    let (first, others) = tokio::join!(biased; first, join_all(others));
    assert!(first.is_err() && others.into_iter().all(|value| value.unwrap() == Some(5)));
    assert!(backend.calls() == 1 && started.elapsed() < 3 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn a_slow_loader_runs_once_and_its_value_is_kept() {
    let ((cache, typed), backend) = (open(Namespace::new("t:")).await, Backend::default());
    for (key, delay) in [(1, Duration::from_millis(10_500)), (2, HOUR / 12)] {
        let slowly = async |backend: Backend| {
            sleep(delay).await;
            backend.answer(Ok::<_, Error>(9)).await
        };
        let callers = (0..4).map(|_| {
            let backend = backend.clone();
            typed.get_or_insert_with(&key, || slowly(backend))
        });
        assert!(join_all(callers).await.into_iter().all(|value| value.unwrap() == 9));
        assert_eq!((backend.calls(), typed.get(&key).await.unwrap()), (1, Some(9)));

        let callers = (0..4).map(|_| {
            let answer = || backend.answer(Ok(Some("slow".into())));
            cache.get_or_load([key], move || {
                let answer = answer();
                async move { (sleep(delay).await, answer.await).1 }
            })
        });
        assert!(join_all(callers).await.into_iter().all(|value| value.unwrap().unwrap() == "slow"));
        assert!(backend.calls() == 1 && cache.contains([key]).await.unwrap());
    }
}

#[tokio::test(start_paused = true)]
async fn callers_share_one_load_even_if_nothing_is_kept() {
    let zero = Duration::ZERO;
    let ((cache, typed), backend) =
        (open(Namespace::new("").null_for(zero)).await, Backend::default());
    let answers = [
        (Loaded::absent(), None),
        (Loaded::new(1).do_not_store(), Some(1)),
        (Loaded::absent().fresh_for(HOUR).do_not_store(), None),
        (Loaded::new(2).ttl(zero), Some(2)),
    ];
    for (answer, expected) in answers {
        let loader = || backend.answer(Ok::<_, Error>(answer.clone()));
        let values = join_all((0..50).map(|_| typed.get_or_load_with(&1, loader))).await;
        assert!(values.into_iter().all(|value| value.unwrap() == expected));
        assert_eq!(backend.calls(), 1, "{answer:?}");
        advance(SECOND).await;
    }
    let values =
        join_all((0..50).map(|_| cache.get_or_load("key", || backend.answer(Ok(None))))).await;
    assert!(values.into_iter().all(|value| value.unwrap().is_none()) && backend.calls() == 1);
}

#[tokio::test(start_paused = true)]
async fn a_loader_sets_its_lifetimes_and_one_caller_refreshes() {
    let ((_, typed), backend) = (open(Namespace::new("")).await, Backend::default());
    let load = async |value: u8| {
        let loaded = Loaded::new(value).fresh_for(HOUR).stale_for(HOUR);
        typed
            .get_or_load_with(&1, || backend.answer(Ok::<_, Error>(loaded)))
            .await
            .unwrap()
            .unwrap()
    };
    assert_eq!(load(1).await, 1);
    advance(HOUR - SECOND).await;
    assert_eq!((load(2).await, backend.calls()), (1, 1));
    advance(HOUR / 2).await;
    assert_eq!((tokio::join!(biased; load(2), load(3)), backend.calls()), ((2, 1), 1));
    advance(3 * HOUR).await;
    assert_eq!((tokio::join!(biased; load(4), load(5)), backend.calls()), ((4, 4), 1));
}

#[tokio::test(start_paused = true)]
async fn a_last_resort_is_served_only_when_the_loader_fails() {
    let policy =
        Namespace::new("").fresh_for(SECOND).stale_for(Duration::ZERO).stale_if_error(HOUR);
    let ((cache, typed), backend) = (open(policy).await, Backend::default());
    let load = async |answer: Option<u8>| {
        let failed = || BoxError::from("down");
        let as_bytes = || backend.answer(answer.map(|it| Some(vec![it].into())).ok_or_else(failed));
        let as_typed = || backend.answer(answer.ok_or_else(failed));
        let (bytes, typed) = tokio::join!(
            cache.get_or_load("key", as_bytes),
            typed.get_or_insert_with(&1, as_typed)
        );
        [bytes.ok().map(|it| it.unwrap()[0]), typed.ok()]
    };
    for (answer, expected) in [(Some(1), 1), (Some(2), 2), (None, 2), (Some(3), 3)] {
        let values = join_all((0..5).map(|_| load(answer))).await;
        assert_eq!((values, backend.calls()), (vec![[Some(expected); 2]; 5], 2));
        advance(HOUR / 4).await;
    }
    advance(HOUR).await;
    assert_eq!(load(None).await, [None, None]);
}

#[tokio::test(start_paused = true)]
async fn a_failing_refresh_backs_off_and_recovers() {
    struct Flaky(Arc<AtomicU32>, Arc<AtomicU32>);
    impl Source for Flaky {
        async fn load(&self, _: &[u8]) -> Result<Option<Bytes>, BoxError> {
            self.0.fetch_add(1, SeqCst);
            answer(self.1.load(SeqCst)).map(|value| Some(vec![value].into()))
        }
    }
    fn answer(state: u32) -> Result<u8, BoxError> {
        if state == 0 { Err("down".into()) } else { Ok(state as u8) }
    }
    let (calls, state) =
        ([(); 3].map(|()| Arc::new(AtomicU32::new(0))), Arc::new(AtomicU32::new(1)));
    let policy = |prefix| Namespace::new(prefix).fresh_for(SECOND).stale_for(HOUR);
    let sourced = policy("s:").source(Flaky(calls[0].clone(), state.clone()));
    let cache = Cache::builder().namespace(policy("")).namespace(sourced).open().await.unwrap();
    let typed = cache.typed::<u8, u8>("t:");
    let call = |at: usize| (calls[at].fetch_add(1, SeqCst), answer(state.load(SeqCst))).1;
    let read_all = async || {
        let as_bytes = || std::future::ready(call(1).map(|it| Some(vec![it].into())));
        let values = [
            cache.get("s:1").await.unwrap().unwrap()[0],
            cache.get_or_load("key", as_bytes).await.unwrap().unwrap()[0],
            typed.get_or_insert_with(&1, async || call(2)).await.unwrap(),
        ];
        sleep(Duration::from_millis(2)).await;
        values
    };
    read_all().await;
    state.store(0, SeqCst);
    advance(2 * SECOND).await;
    for _ in 0..500 {
        assert_eq!(read_all().await, [1; 3]);
    }
    assert!(calls.iter().all(|calls| (2..=12).contains(&calls.load(SeqCst))), "{calls:?}");
    state.store(2, SeqCst);
    advance(HOUR / 12).await;
    read_all().await;
    assert_eq!(read_all().await, [2; 3]);
}

#[tokio::test(start_paused = true)]
async fn a_bulk_loader_gets_each_missing_key_once() {
    let (_, typed) = open(Namespace::new("")).await;
    let (asked, is_down) = (RefCell::new(Vec::new()), Cell::new(false));
    let loader = async |ids: Vec<u8>| {
        asked.borrow_mut().push(ids.clone());
        sleep(SECOND).await;
        let rows = ids.into_iter().rev().chain([99]).filter(|id| id % 5 != 0).map(|id| (id, id));
        if is_down.get() { Err(AppError::Forbidden(1)) } else { Ok(rows) }
    };
    let load = async |ids: &[u8]| typed.get_many_or_load(ids.to_vec(), loader).await;
    typed.insert(&1, &11).await.unwrap();
    let (one, other) = tokio::join!(biased; load(&[1, 2, 2, 3, 5]), load(&[5, 4, 3]));
    assert_eq!(one.unwrap(), [Some(11), Some(2), Some(2), Some(3), None]);
    assert_eq!(other.unwrap(), [None, Some(4), Some(3)]);
    assert_eq!(load(&[5, 4]).await.unwrap(), [None, Some(4)]);
    assert_eq!((asked.take(), typed.get(&99).await.unwrap()), (vec![vec![2, 3, 5], vec![4]], None));

    let (cancelled, taken_over) =
        tokio::join!(biased; timeout(SECOND / 2, load(&[6, 7])), load(&[7, 8]));
    assert!(cancelled.is_err() && taken_over.unwrap() == [Some(7), Some(8)]);
    assert_eq!(asked.take(), [vec![6, 7], vec![8], vec![7]]);

    is_down.set(true);
    assert!(matches!(load(&[1, 9]).await, Err(AppError::Forbidden(1))));
    advance(70 * SECOND).await;
    assert_eq!(load(&[2, 3]).await.unwrap(), [Some(2), Some(3)]);
    assert_eq!(asked.take(), [vec![9], vec![2, 3]]);
}
