//! gcsfuse's command lines, its defaults, and the values that it derives.

use std::time::Duration;

use forebay_config::{GcsfuseLine, LogFormat, LogSeverity, Profile, Resolved, Settings};

fn words(line: &str) -> impl Iterator<Item = std::ffi::OsString> {
    line.split_whitespace().map(Into::into)
}

fn resolve(flags: &str) -> Result<Resolved, forebay_config::Error> {
    match GcsfuseLine::parse(words(&format!("{flags} bucket /mnt")))? {
        GcsfuseLine::Mount { options, .. } => options.resolve([("HOME", "/")]),
        other => panic!("{other:?}"),
    }
}

fn settings(flags: &str) -> Settings {
    resolve(flags).unwrap().settings
}

#[test]
fn the_defaults_are_gcsfuses() {
    let expected = Settings {
        metadata_cache_ttl: Duration::from_secs(60),
        metadata_cache_negative_ttl: Duration::from_secs(5),
        implicit_dirs: false,
        rename_dir_limit: Some(0),
        keep_modes: false,
        log_format: LogFormat::Json,
        cache_size: Some(0),
        ..Settings::default()
    };
    assert_eq!(settings(""), expected);
    for flags in ["--cache-dir /c", "--profile aiml-serving", "-o file-cache:max-size-mb:-1"] {
        assert_eq!(settings(flags).cache_size, None, "{flags} turns the cache on");
    }
}

#[test]
fn older_options_beat_a_profile_and_lose_to_their_successors() {
    let ttl = |flags: &str| settings(&format!("--profile aiml-training {flags}")).metadata_cache_ttl.as_secs();
    assert_eq!(ttl("--stat-cache-ttl 1h"), 60);
    assert_eq!(ttl("--stat-cache-ttl 1h --type-cache-ttl 90500ms"), 91);
    assert_eq!(ttl("--stat-cache-ttl 1s --metadata-cache-ttl-secs 7"), 7);
    assert_eq!(settings("--stat-cache-capacity 1000").stat_cache_max_size, Some(2 << 20));
    assert_eq!(settings("-o debug-fuse --log-severity error").log_severity, LogSeverity::Trace);
    assert_eq!(settings("--debug_gcs=false").log_severity, LogSeverity::Info);
}

#[test]
fn disable_autoconfig_stops_the_machine_type_and_not_the_profile() {
    let settings = settings("--disable-autoconfig --machine-type a3-highgpu-8g --profile aiml-training");
    assert_eq!((settings.metadata_cache_ttl, settings.rename_dir_limit), (Duration::MAX, Some(0)));
}

#[test]
fn what_would_change_the_bucket_is_refused_only_when_on() {
    for flags in [
        "--enable-rapid-writes",
        "--experimental-local-socket-address=10.0.0.1",
        "--create-empty-file --enable-streaming-writes=false",
    ] {
        assert!(resolve(flags).unwrap_err().to_string().ends_with("leave this out"), "{flags}");
    }
    assert_eq!(resolve("--enable-rapid-writes=false --create-empty-file").unwrap().unneeded(), ["create-empty-file"]);
    assert!(resolve("--client-protocol grcp").unwrap_err().to_string().ends_with("did you mean 'grpc'?"));
}

#[test]
fn a_change_of_profile_gives_what_mounting_with_it_would() {
    for flags in ["", "--machine-type a3-highgpu-8g", "--implicit-dirs=false --metadata-cache-ttl-secs 60"] {
        let with = |profile: &Profile| resolve(&format!("{flags} --profile {profile}")).unwrap();
        for (first, second) in Profile::ALL.iter().flat_map(|first| Profile::ALL.iter().map(move |it| (first, it))) {
            let first = with(first);
            assert_eq!(first.provenance().with_profile(&first.settings, Some(*second)), with(second).settings);
        }
    }
}

#[test]
fn the_helper_reads_what_mount_passes() {
    let helper = |line| GcsfuseLine::parse_for_helper(words(line));
    let direct = |line| GcsfuseLine::parse(words(line));
    assert_eq!(helper("/cwd/bucket /mnt -n -o rw,uid=1 -t fuse.gcsfuse"), direct("-o rw,uid=1 bucket -- /mnt"));
    assert_eq!(helper("_ /mnt"), direct("/mnt"));
    assert!(helper("bucket").is_err() && helper("bucket /mnt -o").is_err() && direct("/mnt --uid").is_err());
}
