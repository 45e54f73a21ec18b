//! Traffic with tenants and priorities.

use serde_json::Value;

use super::{json, sim, stdout, with_file};

fn figure(report: &Value, class: &str, name: &str) -> f64 {
    let classes = report["classes"].as_array().unwrap();
    classes.iter().find(|it| it["name"] == class).unwrap()[name].as_f64().unwrap()
}

#[test]
fn each_class_is_reported_with_what_its_tenant_and_priority_get_it() {
    let report = json(&["run", "tenants"]);
    let of = |class, name| figure(&report, class, name);
    assert!((of("bulk", "offered") / 105.0 - 1.0).abs() < 0.02);
    assert!((of("premium", "served") / of("bulk", "served") / 3.0 - 1.0).abs() < 0.05);
    assert_eq!([of("quiet", "failed"), of("interactive", "failed")], [0.0, 0.0]);
    assert!(of("interactive", "p99") < 0.2 && of("backfill", "failed") > 0.99);
    assert!(stdout(&["run", "tenants"]).contains("| interactive |"));
}

fn overloaded(quiet: &str, queue: &str) -> String {
    format!(
        "duration = '2m'\n[backend]\nworkers = 10\nlatency = '100ms'\n\
         [traffic]\npattern = 'poisson'\nrate = '200/s'\n\
         classes = [{{ name = 'flood', share = 49 }}, {{ name = 'quiet', share = 1 {quiet} }}]\n\
         [limit]\nalgorithm = 'fixed'\nmax = 10\n{queue}"
    )
}

#[test]
fn a_limits_queue_is_fifo_until_it_has_tenants_or_adaptive_lifo() {
    let median = |quiet, order| {
        let queue = format!("queue = {{ capacity = 1000, max_wait = '2s' {order} }}");
        let report = with_file(overloaded(quiet, &queue), |path| json(&["run", path]));
        figure(&report, "quiet", "median")
    };
    assert!(median("", "") > 2.0);
    assert!(median(", tenant = 'q'", "") < 0.15);
    assert!(median("", ", adaptive_lifo = true") < 0.3);
}

#[test]
fn a_class_that_could_have_no_effect_is_an_error_with_its_line() {
    for (quiet, cause) in [(", priority = 'High'", "with a queue"), (", weight = 2", "`tenant`")] {
        let output = with_file(overloaded(quiet, ""), |path| sim(&["run", path]));
        let error = String::from_utf8(output.stderr).unwrap();
        assert!(error.contains("line 8") && error.contains(cause), "{error}");
    }
}
