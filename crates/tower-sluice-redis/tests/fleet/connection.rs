//! Passwords, TLS and settings.

use std::{fs, time::Duration};

use tower_sluice_redis::Fleet;

use crate::{
    logs::Logs,
    server::*,
    warmup::{Local, daily, eager},
};

#[test]
fn a_bad_setting_is_an_error_that_shows_no_credentials() {
    for (builder, setting) in [
        (Fleet::builder("http://:s3cret@127.0.0.1"), "url"),
        (Fleet::builder("redis://:s3cret@127.0.0.1:port"), "url"),
        (
            Fleet::builder("redis://:s3cret@127.0.0.1").root_certificate("for a URL with no TLS"),
            "url",
        ),
        (Fleet::cluster_builder([""; 0]), "url"),
        (Fleet::builder("redis://:s3cret@127.0.0.1").timeout(Duration::ZERO), "timeout"),
        (Fleet::builder("redis://:s3cret@127.0.0.1").prefix(""), "prefix"),
    ] {
        let shown = format!("{builder:?}");
        let error = builder.build().unwrap_err();
        assert!(
            error.setting() == setting && !format!("{shown} {error} {error:?}").contains("s3cret"),
            "{error}"
        );
    }
    let fleet = Fleet::builder("redis://127.0.0.1").build().unwrap();
    let bucket = tower_sluice::LeakyBucketLayer::builder().rate(1, SECOND);
    assert!(bucket.slot_source(fleet.bucket("api").fallback(0, SECOND)).build().is_err());
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_password_and_tls_work_and_credentials_show_nowhere() {
    let (logs, directory) = (Logs::capture(), tempfile::tempdir().unwrap());
    let identity = rcgen::generate_simple_self_signed(["127.0.0.1".into()]).unwrap();
    let [certificate, key] =
        [("cert", identity.cert.pem()), ("key", identity.signing_key.serialize_pem())].map(
            |(name, pem)| {
                fs::write(directory.path().join(name), pem).unwrap();
                directory.path().join(name).display().to_string()
            },
        );
    let tls_port = std::cell::Cell::new(0);
    let _redis = Redis::start_with(|| {
        tls_port.set(free_port());
        let port = tls_port.get().to_string();
        let tls = [
            "--tls-port",
            &port,
            "--tls-cert-file",
            &certificate,
            "--tls-key-file",
            &key,
            "--tls-auth-clients",
            "no",
        ];
        tls.into_iter().chain(["--requirepass", "s3cret"]).map(String::from).collect()
    })
    .await;

    let mut shown = String::new();
    for (password, is_trusted, works) in
        [("s3cret", true, true), ("wrong-s3cret", true, false), ("s3cret", false, false)]
    {
        let builder = Fleet::builder(format!("rediss://:{password}@127.0.0.1:{}", tls_port.get()))
            .timeout(30 * SECOND);
        let fleet =
            if is_trusted { builder.root_certificate(identity.cert.pem()) } else { builder }
                .build()
                .unwrap();
        let node = Local::new(eager(&fleet, daily()));
        let result = node.handle.sync().await;
        assert_eq!(result.is_ok(), works, "{result:?}");
        shown += &format!(
            "{result:?} {fleet:?} {:?} {:?} {:?}",
            fleet.store(),
            fleet.bucket("api"),
            node.handle.snapshot()
        );
    }
    assert!(!logs.lines_with("store fails").is_empty());
    assert!(logs.lines_with("s3cret").is_empty() && !shown.contains("s3cret"));
}
