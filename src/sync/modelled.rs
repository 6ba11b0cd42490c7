pub(crate) use loom::{
    sync::{
        MutexGuard,
        atomic::{AtomicBool, AtomicU64},
    },
    thread::yield_now,
};

#[derive(Default)]
pub(crate) struct Mutex<T>(loom::sync::Mutex<T>);

impl<T> Mutex<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(loom::sync::Mutex::new(value))
    }

    pub(crate) fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub(crate) fn try_lock(&self) -> Option<MutexGuard<'_, T>> {
        self.0.try_lock().ok()
    }
}

#[derive(Default)]
pub(crate) struct Condvar(loom::sync::Condvar);

impl Condvar {
    pub(crate) fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(std::sync::PoisonError::into_inner)
    }

    pub(crate) fn notify_all(&self) {
        self.0.notify_all();
    }
}

pub(crate) fn lock_unless<T>(
    mutex: &Mutex<T>,
    give_up: impl Fn() -> bool,
) -> Option<MutexGuard<'_, T>> {
    loop {
        let guard = mutex.try_lock();
        if guard.is_some() || give_up() {
            return guard;
        }
        yield_now();
    }
}
