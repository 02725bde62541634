use std::{cell::Cell, sync::mpsc, time::Duration};

use super::*;
use crate::{DeviceId, DeviceType};

const KIB: usize = 1 << 10;

/// Runs its closure when it drops. It stands for a registration, or for a buffer's owner.
struct OnDrop(Box<dyn Fn() + Send + Sync>);

impl Drop for OnDrop {
    fn drop(&mut self) {
        (self.0)();
    }
}

fn fake(device: DeviceId, len: usize, owner: impl Send + Sync + 'static) -> Buffer {
    // SAFETY: no tensor is made of it, and the cache never reads or writes memory.
    unsafe { Buffer::from_raw(std::ptr::without_provenance_mut(4096), len, device, true, owner) }
}

fn device() -> DeviceId {
    DeviceId::new(DeviceType::new("NONE"), 0)
}

/// All of these have one address. They lock nothing, so tests that use them can run side by side.
fn on_device(len: usize) -> RegistrationRequest {
    RegistrationRequest::whole(&fake(device(), len, ()))
}

fn get(
    cache: &RegistrationCache<()>,
    request: &RegistrationRequest,
) -> Result<Arc<Registered<()>>> {
    cache.find_or_register(request, |()| true, |_| Ok(()))
}

fn has(cache: &RegistrationCache<()>, request: &RegistrationRequest) -> bool {
    cache.find(request, |()| true).is_some()
}

#[test]
fn an_entry_serves_only_its_own_buffer_domain_and_cache() {
    let [cache, other] = [(); 2].map(|()| RegistrationCache::new(KIB, 8));
    let request = on_device(16);
    let first = get(&cache, &request).unwrap();
    assert!(Arc::ptr_eq(&first, &get(&cache, &request).unwrap()));
    assert!(!has(&cache, &on_device(16)) && !has(&other, &request));
    assert!(!has(&cache, &RegistrationRequest { domain: 1, ..request.clone() }));
    let replacement = cache.find_or_register(&request, |()| false, |_| Ok(())).unwrap();
    assert!(!Arc::ptr_eq(&first, &replacement));
    assert_eq!(cache.table.lock().evictable_bytes(), 16);
}

#[test]
fn a_buffer_that_becomes_a_pool_is_registered_whole_and_never_evicted() {
    for len in [16, 3 * KIB] {
        let cache = RegistrationCache::new(4 * KIB, 1);
        let used = RegistrationRequest { addresses: 4096..4100, ..on_device(len) };
        get(&cache, &used).unwrap();
        let pool = RegistrationRequest { is_pool: true, ..used.clone() };
        assert_eq!(get(&cache, &pool).unwrap().addresses().len(), len);
        assert_eq!(cache.table.lock().evictable_bytes(), 0);
        [16; 2].map(on_device).iter().for_each(|other| _ = get(&cache, other).unwrap());
        assert!(has(&cache, &used));
    }
}

#[test]
fn a_buffer_keeps_nothing_for_a_miss_or_for_caches_that_have_gone() {
    let request = on_device(16);
    let is_tagged = |id| request.buffer.existing_attachment::<Tag<()>>(id).is_some();
    let [gone, kept, new] = [(); 3].map(|()| RegistrationCache::new(KIB, 8));
    assert!(!has(&gone, &request) && !is_tagged(gone.id));
    [&gone, &kept].iter().for_each(|cache| _ = get(cache, &request).unwrap());
    let ids = [gone.id, kept.id, new.id];
    drop(gone);
    get(&new, &request).unwrap();
    assert_eq!(ids.map(is_tagged), [false, true, true]);
}

#[test]
fn the_least_recently_used_goes_first_but_no_pool_and_none_that_is_held() {
    for (max_bytes, max_entries) in [(3 * KIB, 100), (100 * KIB, 3)] {
        let cache = RegistrationCache::new(max_bytes, max_entries);
        let pool = RegistrationRequest { is_pool: true, ..on_device(200 * KIB) };
        let [held, reused, stale, new] = [KIB; 4].map(on_device);
        let _held = get(&cache, &held).unwrap();
        [&pool, &reused, &stale, &reused].iter().for_each(|it| _ = get(&cache, it).unwrap());
        assert!(!cache.has_room_for(&new.buffer));
        get(&cache, &new).unwrap();
        let kept = [&pool, &held, &reused, &stale, &new].map(|it| has(&cache, it));
        assert_eq!(kept, [true, true, true, false, true]);
    }
}

#[test]
fn what_can_never_fit_is_refused_with_the_remedy_and_evicts_nothing_unless_forced() {
    let cache = RegistrationCache::new(KIB, 8).with_remedy("raise the setting");
    let (small, large) = (on_device(16), on_device(2 * KIB));
    get(&cache, &small).unwrap();
    let error = get(&cache, &large).unwrap_err();
    assert_eq!(error.code(), Code::ResourceExhausted);
    assert!(error.to_string().contains("raise the setting") && has(&cache, &small), "{error}");
    get(&cache, &RegistrationRequest { is_forced: true, ..large }).unwrap();
}

#[test]
fn only_a_shortage_of_memory_empties_the_cache_and_is_tried_again() {
    for (code, expected) in [(Code::FailedPrecondition, 1), (Code::ResourceExhausted, 2)] {
        let (cache, idle, calls) = (RegistrationCache::new(KIB, 8), on_device(16), Cell::new(0));
        get(&cache, &idle).unwrap();
        let fail = |_| {
            calls.set(calls.get() + 1);
            Err(Error::new(code, "no"))
        };
        assert!(cache.find_or_register(&on_device(16), |()| true, fail).is_err());
        assert_eq!((calls.get(), has(&cache, &idle)), (expected, expected == 1));
    }
}

/// The only test here that locks memory, since the count is the process's.
#[test]
fn two_caches_share_half_of_the_locked_memory_limit() {
    let [ours, theirs] = [(); 2].map(|()| RegistrationCache {
        locked_memory_limit: Some(8 * KIB),
        ..RegistrationCache::new(usize::MAX, 8)
    });
    let on_host = |len| RegistrationRequest::whole(&fake(DeviceId::CPU, len, ()));
    let [a, b, c] = [3 * KIB, 2 * KIB, 2 * KIB].map(on_host);
    get(&theirs, &a).unwrap();
    assert!(!ours.has_room_for(&b.buffer) && ours.has_room_for(&on_device(8 * KIB).buffer));
    assert_eq!(get(&ours, &b).unwrap_err().code(), Code::ResourceExhausted);
    get(&theirs, &b).unwrap();
    get(&ours, &c).unwrap();
    assert_eq!((has(&theirs, &a), LockedMemory::total()), (false, 4 * KIB));

    let pool = RegistrationRequest { is_pool: true, ..on_host(5 * KIB) };
    assert!(get(&ours, &pool).is_err());
    get(&ours, &RegistrationRequest { is_forced: true, ..pool.clone() }).unwrap();
    let alone = ours.register_uncached(&a.buffer, a.addresses.clone(), |_| Ok(())).unwrap();
    assert_eq!(LockedMemory::total(), 12 * KIB);
    drop((alone, b, ours));
    assert_eq!(LockedMemory::total(), 0);
}

#[test]
fn a_buffer_that_is_used_slice_by_slice_is_registered_only_a_few_times() {
    for order in [Vec::from_iter(0..300), Vec::from_iter((0..300).rev())] {
        let (cache, whole, total) =
            (RegistrationCache::new(30_000, 8), on_device(30_000), Cell::new(0));
        for start in order.into_iter().map(|at| whole.addresses.start + at * 100) {
            let slice = RegistrationRequest { addresses: start..start + 100, ..whole.clone() };
            let register = |addresses: Range<usize>| {
                assert!(total.get() > 0 || addresses == slice.addresses);
                total.set(total.get() + addresses.len());
                Ok(())
            };
            cache.find_or_register(&slice, |()| true, register).unwrap();
        }
        assert!(has(&cache, &whole) && total.get() <= 3 * 30_000, "{total:?}");
    }
}

#[test]
fn callers_that_miss_together_register_once() {
    let (cache, request, calls) =
        (RegistrationCache::new(KIB, 8), on_device(16), AtomicU64::new(0));
    let register = |_| {
        calls.fetch_add(1, Relaxed);
        std::thread::sleep(Duration::from_millis(20));
        Ok(())
    };
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| cache.find_or_register(&request, |()| true, register).unwrap());
        }
    });
    assert_eq!(calls.into_inner(), 1);
}

#[test]
fn memory_is_freed_only_after_it_is_deregistered_on_whichever_thread() {
    type Cache = RegistrationCache<OnDrop>;
    type Action = fn(&mut Option<Cache>);
    let evict = |cache: &mut Option<Cache>| {
        let register = |_| Ok(OnDrop(Box::new(|| ())));
        cache.as_ref().unwrap().find_or_register(&on_device(16), |_| true, register).unwrap();
    };
    let others: [Option<Action>; 3] = [None, Some(evict), Some(|it| *it = None)];
    for other in others {
        let (cache, (log, events)) = (Cache::new(KIB, 1), mpsc::channel());
        let freeing = log.clone();
        let buffer = fake(device(), 16, OnDrop(Box::new(move || freeing.send("freed").unwrap())));
        let register = |_| {
            let log = log.clone();
            Ok(OnDrop(Box::new(move || {
                log.send("deregistering").unwrap();
                // Long enough for a free that does not wait to come first.
                std::thread::sleep(Duration::from_millis(50));
                log.send("deregistered").unwrap();
            })))
        };
        cache.find_or_register(&RegistrationRequest::whole(&buffer), |_| true, register).unwrap();
        let (mut cache, mut seen) = (Some(cache), Vec::new());
        std::thread::scope(|scope| {
            if let Some(other) = other {
                let cache = &mut cache;
                scope.spawn(move || other(cache));
                seen.push(events.recv().unwrap());
            }
            drop(buffer);
        });
        seen.extend(events.try_iter());
        assert_eq!(seen, ["deregistering", "deregistered", "freed"]);
    }
}

#[test]
fn a_removed_entry_is_found_no_more_even_if_it_is_held_or_a_pools() {
    let cache = RegistrationCache::new(KIB, 8);
    let requests =
        [RegistrationRequest { is_pool: true, ..on_device(16) }, on_device(16), on_device(16)];
    let held = [0, 1, 2].map(|at| cache.find_or_register(&requests[at], |_| true, |_| Ok(at)));
    cache.remove(|at| *at < 2);
    let found = requests.each_ref().map(|request| cache.find(request, |_| true).is_some());
    assert_eq!((found, cache.table.lock().evictable_bytes()), ([false, false, true], 16));
    assert_eq!(held.map(|it| Arc::strong_count(&it.unwrap())), [1, 1, 2]);
}
