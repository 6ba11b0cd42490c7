pub(crate) use parking_lot::{Mutex, MutexGuard};
pub(crate) use std::{
    sync::atomic::{AtomicBool, AtomicU64},
    thread::yield_now,
};

#[derive(Default)]
pub(crate) struct Condvar(parking_lot::Condvar);

impl Condvar {
    pub(crate) fn wait<'a, T>(&self, mut guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(&mut guard);
        guard
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Waits for `mutex`, unless `give_up` becomes true first.
pub(crate) fn lock_unless<T>(
    mutex: &Mutex<T>,
    give_up: impl Fn() -> bool,
) -> Option<MutexGuard<'_, T>> {
    loop {
        let guard = mutex.try_lock_for(std::time::Duration::from_micros(200));
        if guard.is_some() || give_up() {
            return guard;
        }
    }
}
