//! Replaying a user's CSV file.

use std::path::Path;

use serde_json::Value;

use crate::{sim, with_file};

/// The figures, or the error. There is one worker, so they depend on every time and size.
fn replay(csv: &str) -> Result<Value, String> {
    let scenario = "duration = '1m'\n[backend]\nworkers = 1\nlatency = '2s'\n[traffic]\npattern = 'trace'\n\
                    trace = { file = 'calls.csv', time = 'When', size = 'Tokens' }";
    let output = with_file(scenario, |path| {
        std::fs::write(Path::new(path).with_file_name("calls.csv"), csv).unwrap();
        sim(&["run", path, "--json"])
    });
    match serde_json::from_slice::<Value>(&output.stdout) {
        Ok(report) => Ok(report["figures"].clone()),
        Err(_) => Err(String::from_utf8(output.stderr).unwrap()),
    }
}

#[test]
fn files_as_people_export_them_give_the_same_run() {
    let clean = replay("When,Tokens\n0,30\n0.5,10\n2,20\n").unwrap();
    // They take 3, 1 and 2 s, and end at 3, 4 and 6 s.
    assert!((clean["time"].as_f64().unwrap() - 3.5).abs() < 1e-6);
    for csv in [
        "When,Tokens\n2024-05-31 23:59:59,30\n2024-05-31 23:59:59.5000000,10\n2024-06-01 00:00:01,20",
        "When,Tokens\n2024-05-31T12:00:00Z,30\n2024-05-31T14:00:00.5+02:00,10\n2024-05-31 12:00:02 UTC,20",
        "When,Tokens\r1717156800,30\r1717156800.5,10\r1717156802,20",
        "When,Tokens\n1717156800000,30\n1717156800500,10\n1717156802000,20",
        "\u{feff}When;Tokens\r\n1717156800;30,0\r\n1717156800,5;10\r\n1717156802;20\r\n;\r\n",
        "Calls of May\n\nid\t tokens \t\"WHEN\"\n\nc\t20\t2\na\t30\t0\n\nb\t10\t0.5\n\n",
    ] {
        assert_eq!(replay(csv).as_ref(), Ok(&clean), "{csv}");
    }
}

#[test]
fn a_bad_file_is_refused_with_its_line_and_the_cause() {
    for (csv, expected) in [
        ("When,Tokens\r\n1,5\r\n\r\n01/02/2024 10:00,5", ["line 4", "ISO form"]),
        ("When,Tokens\n1,5\n2,", ["line 3", "the size"]),
        ("When;Tokens\n1;1,200", ["line 2", "thousands separator"]),
        ("When,Tokens\n1,1,200", ["line 2", "more cells"]),
        ("When,Tokens\n1717156800,5\n1717156800500,5", ["line 3", "form or unit"]),
        ("When,Size\n1,5", ["no column `Tokens`", "`Size`"]),
        ("Time,Tokens\n1,5", ["column `When`", "Time,Tokens"]),
        ("When,Tokens\n", ["calls.csv", "no rows"]),
    ] {
        let message = replay(csv).unwrap_err();
        assert!(expected.iter().all(|part| message.contains(part)), "{message}");
    }
}
