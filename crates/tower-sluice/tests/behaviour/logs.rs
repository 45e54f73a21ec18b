//! Capturing what a test logs.

use std::{cell::RefCell, io, sync::Once};

thread_local! {
    static LOG: RefCell<Vec<u8>> = const { RefCell::new(Vec::new()) };
}

/// What this thread has logged since it was made.
pub struct Logs;

impl Logs {
    pub fn capture() -> Self {
        // One global subscriber: tracing caches its interest in events across threads.
        static INSTALL: Once = Once::new();
        INSTALL.call_once(|| {
            tracing_subscriber::fmt()
                .with_max_level(tracing::Level::TRACE)
                .with_ansi(false)
                .with_writer(|| Self)
                .init();
            // An event that another thread first met during that call is cached as unwanted.
            tracing::callsite::rebuild_interest_cache();
        });
        LOG.take();
        Self
    }

    pub fn lines_with(&self, text: &str) -> Vec<String> {
        let log = LOG.with_borrow(|log| String::from_utf8_lossy(log).into_owned());
        log.lines().filter(|line| line.contains(text)).map(String::from).collect()
    }
}

impl io::Write for Logs {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        LOG.with_borrow_mut(|log| log.write(bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
