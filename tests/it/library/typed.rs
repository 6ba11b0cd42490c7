//! Typed handles, atomic updates, listing, invalidation and listeners.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Debug,
    sync::mpsc,
};

use futures_util::TryStreamExt;
use seawall::{
    BoxError, Bytes, Cache, Error, ErrorKind, Json, Loaded, Namespace, Raw, RemovalCause, Source,
    TimeToLive,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tempfile::TempDir;
use tokio::{sync::oneshot, task::JoinSet, time::advance};

use super::{HOUR, eventually, text};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
struct Profile {
    #[serde(default, skip_serializing_if = "Option::is_none")]
    nickname: Option<String>,
    by_year: BTreeMap<(u16, u8), f64>,
    anything: serde_json::Value,
    #[serde(flatten)]
    rest: BTreeMap<String, u8>,
}

#[tokio::test]
async fn values_of_any_shape_and_size_outlive_a_restart_but_not_their_version() {
    let dir = TempDir::new().unwrap();
    let profile = |nickname| Profile {
        nickname,
        by_year: [((2026, 1), f64::INFINITY)].into(),
        anything: serde_json::json!({"a": [1, null, "b"]}),
        rest: [("extra".into(), 1)].into(),
    };
    let (short, long) = (profile(None), profile(Some("é".repeat(50_000))));
    let cache = Cache::open(&dir).await.unwrap();
    let profiles = cache.typed::<u64, Profile>("p:").version(1);
    profiles.insert(&1, &short).await.unwrap();
    profiles.insert(&2, &long).await.unwrap();
    cache.close().await.unwrap();

    let cache = Cache::open(&dir).await.unwrap();
    let profiles = cache.typed::<u64, Profile>("p:").version(1);
    assert_eq!(profiles.get(&2).await.unwrap().as_ref(), Some(&long));
    assert_eq!(profiles.get_many(&[1, 2, 3]).await.unwrap(), [Some(short), Some(long), None]);
    for version in [0, 2] {
        let other = profiles.clone().version(version);
        assert_eq!(other.get_many(&[1, 2]).await.unwrap(), [None, None]);
        assert!(other.entries().next().await.is_none());
    }
    let next = cache.typed::<u64, String>("p:").version(2);
    let loaded = next.get_or_insert_with(&1, async || Ok::<_, Error>("new".into())).await;
    assert_eq!(loaded.unwrap(), "new");
    assert_eq!(next.get(&1).await.unwrap().unwrap(), "new");
    assert_eq!(profiles.get(&1).await.unwrap(), None);

    let unraised = cache.typed::<u64, u8>("p:").version(1);
    let error = unraised.get(&2).await.unwrap_err();
    assert!(error.kind() == ErrorKind::Codec && error.to_string().contains("version"), "{error}");
    assert_eq!(unraised.compute(&2, |_| None).await.unwrap_err().kind(), ErrorKind::Codec);
    assert_eq!(unraised.get_or_insert_with(&2, async || Ok::<_, Error>(9)).await.unwrap(), 9);
}

#[tokio::test]
async fn raw_bytes_that_look_like_a_version_stay_whole() {
    let cache = Cache::in_memory().await.unwrap();
    let raw = |version| cache.typed::<u8, Vec<u8>>("").codec(Raw).version(version);
    raw(5).insert(&1, &b"five".to_vec()).await.unwrap();
    let with_header = cache.get("1").await.unwrap().unwrap().to_vec();
    for length in 0..=with_header.len() {
        let value = with_header[..length].to_vec();
        raw(0).insert(&2, &value).await.unwrap();
        assert_eq!(
            (raw(0).get(&2).await.unwrap(), raw(5).get(&2).await.unwrap()),
            (Some(value), None)
        );
    }
}

async fn check_keys<K>(cache: &Cache, keys: impl IntoIterator<Item = (K, &'static str)>)
where
    K: Serialize + DeserializeOwned + Ord + Debug + Send + 'static,
{
    let (typed, keys) = (cache.typed::<K, ()>("k:"), BTreeMap::from_iter(keys));
    for (key, written) in &keys {
        assert_eq!(String::from_utf8(typed.key(key).unwrap()).unwrap(), format!("k:{written}"));
        typed.insert(key, &()).await.unwrap();
    }
    let listed: BTreeMap<K, ()> = typed.entries().try_collect().await.unwrap();
    assert!(listed.keys().eq(keys.keys()), "{listed:?}");
    assert_eq!(typed.invalidate_all().await.unwrap(), keys.len() as u64);
}

#[tokio::test]
async fn keys_are_readable_text_and_no_two_meet() {
    #[derive(Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
    enum Owner {
        Nobody,
        User(i64),
        Team { name: String, is_open: bool },
    }
    let cache = Cache::in_memory().await.unwrap();
    let pair = |a: &str, b: &str| (a.to_owned(), b.to_owned());
    check_keys(&cache, [("a:b\\".to_owned(), "a:b\\"), (String::new(), "")]).await;
    let pairs =
        [(pair("a:b", "c"), r"a\:b:c"), (pair("a", "b:c"), r"a:b\:c"), (pair("\\", ""), r"\\:")];
    check_keys(&cache, pairs).await;
    check_keys(&cache, [(None, "None"), (Some("None".to_owned()), "Some:None")]).await;
    check_keys(&cache, [((vec![1u8], vec![]), "1:1:0"), ((vec![], vec![1u8]), "0:1:1")]).await;
    let team = Owner::Team { name: "é".into(), is_open: true };
    check_keys(
        &cache,
        [(Owner::Nobody, "Nobody"), (Owner::User(-7), "User:-7"), (team, "Team:é:true")],
    )
    .await;
    let by_map = cache.typed::<BTreeMap<u8, u8>, ()>("k:");
    assert_eq!(by_map.get(&BTreeMap::new()).await.unwrap_err().kind(), ErrorKind::Codec);
}

#[tokio::test]
async fn a_typed_handle_reads_the_rows_of_a_source() {
    struct Rows;
    impl Source for Rows {
        async fn load(&self, id: &[u8]) -> Result<Option<Bytes>, BoxError> {
            Ok(Some([b"[", id, b"]"].concat().into()))
        }
    }
    let cache = Cache::builder().namespace(Namespace::new("r:").source(Rows)).open().await.unwrap();
    let rows = cache.typed::<u32, Vec<u32>>("r:").codec(Json);
    assert_eq!(rows.get(&7).await.unwrap().unwrap(), [7]);
    let unreadable = rows.version(1);
    let loaded = unreadable.get_or_load(&7, async || Ok::<_, Error>(None)).await;
    assert_eq!(loaded.unwrap_err().kind(), ErrorKind::Codec);
}

#[tokio::test(start_paused = true)]
async fn writing_through_does_not_make_a_loaded_key_immortal() {
    let policy = Namespace::new("n:").fresh_for(HOUR).stale_for(HOUR);
    let cache = Cache::builder().namespace(policy).open().await.unwrap();
    let [within, outside] = ["n:", "o:"].map(|prefix| cache.typed::<u8, u8>(prefix));
    for typed in [&within, &outside] {
        typed.get_or_insert_with(&1, async || Ok::<_, Error>(0)).await.unwrap();
        typed.insert(&1, &1).await.unwrap();
        typed.compute(&1, |old| Some(old? + 1)).await.unwrap();
        typed.insert(&2, &2).await.unwrap();
        typed.compute(&3, |_| Some(2)).await.unwrap();
    }
    advance(HOUR).await;
    assert_eq!(within.get_many(&[1, 2, 3]).await.unwrap(), [Some(2); 3]);
    advance(2 * HOUR).await;
    assert_eq!(within.get_many(&[1, 2, 3]).await.unwrap(), [None; 3]);
    assert_eq!(outside.get_many(&[1, 2, 3]).await.unwrap(), [None, Some(2), Some(2)]);
}

#[tokio::test(flavor = "multi_thread")]
async fn no_update_is_lost_and_a_key_keeps_its_ttl() {
    let dir = TempDir::new().unwrap();
    let cache = Cache::open(&dir).await.unwrap();
    let lists = cache.typed::<(), Vec<u8>>("list");
    lists.insert_with_ttl(&(), &vec![], HOUR).await.unwrap();
    let mut writers = JoinSet::new();
    for number in 0..200 {
        let lists = lists.clone();
        writers.spawn(async move {
            lists.compute(&(), |list| Some([list?, vec![number]].concat())).await.unwrap();
            lists.cache().increment_with_ttl("count", 1, HOUR).await.unwrap()
        });
    }
    assert!(BTreeSet::from_iter(writers.join_all().await).into_iter().eq(1..=200));
    assert!(BTreeSet::from_iter(lists.get(&()).await.unwrap().unwrap()).into_iter().eq(0..200));
    for key in ["list", "count"] {
        assert!(matches!(cache.ttl(key).await.unwrap(), Some(TimeToLive::Left(_))));
    }
    assert_eq!(cache.increment("list", 1).await.unwrap_err().kind(), ErrorKind::WrongType);
    assert_eq!(cache.increment("count", i64::MAX).await.unwrap_err().kind(), ErrorKind::Refused);

    let panicking = cache.clone();
    let panicked =
        tokio::spawn(async move { panicking.compute("count", |_| panic!("on purpose")).await });
    assert!(panicked.await.is_err());
    assert_eq!(text(&cache, "count").await.unwrap(), "200");
    assert_eq!(cache.compute("count", |_| None).await.unwrap(), None);
    assert!(!cache.contains("count").await.unwrap());
}

#[tokio::test]
async fn keys_on_disk_are_listed_invalidated_and_heard_of() {
    let dir = TempDir::new().unwrap();
    let cache = Cache::open(&dir).await.unwrap();
    let value = |id: u32| format!("{id:0300}");
    for id in 0..600 {
        let typed = cache.typed::<u32, String>(["even:", "odd:"][id as usize % 2]);
        typed.insert(&id, &value(id)).await.unwrap();
    }
    cache.command(["RPUSH", "odd:list", "a"]).await.unwrap();
    cache.close().await.unwrap();

    let odd = BTreeMap::from_iter((1..600).step_by(2).map(|id| (id, value(id))));
    let cache = Cache::open(&dir).await.unwrap();
    let listed = cache.typed::<u32, String>("odd:").entries().try_collect::<BTreeMap<_, _>>();
    assert_eq!((&listed.await.unwrap(), cache.statistics().hits), (&odd, 0));
    cache.close().await.unwrap();

    let cache = Cache::open(&dir).await.unwrap();
    let (typed, (sender, removed)) = (cache.typed::<u32, String>("odd:"), mpsc::channel());
    typed.on_removal(move |id, value, _| sender.send((id, value)).unwrap());
    assert_eq!(typed.invalidate_all().await.unwrap(), 301);
    assert_eq!(BTreeMap::from_iter(removed.try_iter()), odd);
    assert_eq!(cache.key_count().await.unwrap(), 300);
}

#[tokio::test]
async fn an_invalidation_beats_a_load_in_flight() {
    for by_tag in [false, true] {
        let cache = Cache::in_memory().await.unwrap();
        let (typed, other) = (cache.typed::<u8, u8>("t:"), cache.typed::<u8, u8>("u:"));
        typed.insert_loaded(&1, Loaded::new(1).tag("x").tag("y")).await.unwrap();
        typed.compute(&1, |_| Some(2)).await.unwrap();
        other.insert_loaded(&1, Loaded::new(1).tag("x")).await.unwrap();
        let (release, released) = oneshot::channel();
        let load = typed.get_or_load_with(&2, async || {
            Ok::<_, BoxError>(Loaded::new(released.await?).tag("y"))
        });
        let late_caller = async {
            match by_tag {
                true => cache.invalidate_tags(["y"]).await.unwrap(),
                false => assert_eq!(cache.invalidate_prefix("t:").await.unwrap(), 1),
            }
            let load =
                typed.get_or_load_with(&2, async || Ok::<_, Error>(Loaded::new(8).do_not_store()));
            tokio::join!(biased; load, async { release.send(7).unwrap() }).0
        };
        let (early, late) = tokio::join!(biased; load, late_caller);
        assert_eq!((early.unwrap(), late.unwrap()), (Some(7), Some(8)));
        assert_eq!(typed.get_many(&[1, 2]).await.unwrap(), [None, None]);
        assert_eq!(other.get(&1).await.unwrap(), Some(1));
    }
}

#[tokio::test]
async fn invalidating_a_prefix_forgets_only_its_absences() {
    let cache = Cache::in_memory().await.unwrap();
    let typed = cache.typed::<String, u8>("");
    let load =
        async |key, value| typed.get_or_load(key, async || Ok::<_, Error>(value)).await.unwrap();
    assert_eq!([load("a:1", None).await, load("b:1", None).await], [None, None]);
    cache.invalidate_prefix("a:").await.unwrap();
    assert_eq!([load("a:1", Some(1)).await, load("b:1", Some(1)).await], [Some(1), None]);
}

#[tokio::test(start_paused = true)]
async fn a_listener_hears_of_each_value_once_and_may_use_the_cache() {
    let cache = Cache::builder().max_entries(50).open().await.unwrap();
    let (typed, (sender, removed)) = (cache.typed::<u32, u32>("t:"), mpsc::channel());
    let inner = typed.blocking();
    typed.on_removal(move |key, value, cause| {
        assert_ne!(inner.get(&key).unwrap(), Some(value));
        sender.send((key, value, cause)).unwrap();
    });
    cache.on_removal("t:1", |_| panic!("on purpose"));
    typed.insert(&1, &10).await.unwrap();
    typed.insert(&1, &11).await.unwrap();
    typed.remove(&1).await.unwrap();
    typed.insert(&2, &20).await.unwrap();
    cache.clear().await.unwrap();
    cache.select(1).unwrap().set_with_ttl("t:3", [30], HOUR).await.unwrap();
    typed.insert_with_ttl(&3, &30, HOUR).await.unwrap();
    advance(2 * HOUR).await;
    use RemovalCause::*;
    let expected = [(1, 10, Replaced), (1, 11, Deleted), (2, 20, Deleted), (3, 30, Expired)];
    assert_eq!(expected.map(|_| removed.recv_timeout(HOUR / 60).unwrap()), expected);

    for key in 200..1000 {
        typed.insert(&key, &key).await.unwrap();
    }
    let mut evicted = Vec::new();
    tokio::time::resume();
    eventually("each key is held or was evicted", async || {
        evicted.extend(removed.try_iter());
        evicted.len() as u64 + cache.key_count().await.unwrap() == 800
    })
    .await;
    assert!(evicted.len() >= 740 && evicted.iter().all(|it| it.0 == it.1 && it.2 == Evicted));
    cache.close().await.unwrap();
}

#[tokio::test]
async fn a_bound_is_kept_and_named_as_its_user_knows_it() {
    let cache = Cache::builder().max_memory(8 << 20).open().await.unwrap();
    for key in 0..81u8 {
        cache.set([key], [0; 100]).await.unwrap();
    }
    assert!((8100..1 << 20).contains(&cache.statistics().memory_bytes));
    let (huge, typed) = (Bytes::from(vec![0; 9 << 20]), cache.typed::<u8, Bytes>("t:").codec(Raw));
    for refused in [cache.set("huge", &huge).await, typed.insert(&1, &huge).await] {
        let error = refused.unwrap_err();
        assert!(
            error.kind() == ErrorKind::Full && error.to_string().contains("max_memory"),
            "{error}"
        );
    }
    let loaded = typed.get_or_insert_with(&1, async || Ok::<_, Error>(huge.clone())).await;
    assert_eq!(loaded.unwrap().len(), huge.len());
    cache.set("next", "write").await.unwrap();
    assert_eq!((cache.key_count().await.unwrap(), cache.statistics().evicted_keys), (82, 0));

    for key in 0..8000u32 {
        cache.set(key.to_le_bytes(), [0; 1000]).await.unwrap();
    }
    cache.set("large", &huge[..3 << 20]).await.unwrap();
    cache.set("next", "write").await.unwrap();
    assert!(cache.contains("large").await.unwrap() && cache.statistics().memory_bytes < 17 << 19);

    let strict = Cache::builder().eviction(seawall::EvictionPolicy::NoEviction);
    for (builder, name) in
        [(strict.clone().max_entries(9), "max_entries"), (strict.max_memory(1 << 20), "max_memory")]
    {
        let cache = builder.open().await.unwrap().blocking();
        let error =
            (0..9999u32).find_map(|key| cache.set(key.to_le_bytes(), [0; 999]).err()).unwrap();
        assert!(
            error.to_string().contains(name) && !error.to_string().contains("maxmemory"),
            "{error}"
        );
    }
}
