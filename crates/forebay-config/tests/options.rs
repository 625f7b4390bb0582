//! Options as users write them, through each source.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use clap::Parser;
use forebay_config::{Durability, Options, Policy, Resolved, Settings, Source, parse_size};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    options: Options,
}

fn resolve<S: AsRef<OsStr>>(flags: &[S], env: &[(&str, &str)]) -> Result<Resolved, String> {
    let arguments = [OsStr::new("forebay")].into_iter().chain(flags.iter().map(AsRef::as_ref));
    let command = Command::try_parse_from(arguments).map_err(|error| error.kind().to_string())?;
    command.options.resolve(env.iter().copied()).map_err(|error| error.to_string())
}

fn with_file(yaml: impl AsRef<[u8]>, flags: &str, env: &[(&str, &str)]) -> Result<Resolved, String> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, yaml).unwrap();
    let path = file.path().to_str().unwrap();
    let flags: Vec<_> = ["--config-file", path].into_iter().chain(flags.split_whitespace()).collect();
    resolve(&flags, env).map_err(|error| error.replace(path, "FILE"))
}

fn flags(line: &str) -> Result<Resolved, String> {
    resolve(&line.split_whitespace().collect::<Vec<_>>(), &[])
}

fn settings(line: &str) -> Settings {
    flags(line).unwrap().settings
}

fn file_settings(yaml: impl AsRef<[u8]>) -> Settings {
    Settings { config_file: None, ..with_file(yaml, "", &[]).unwrap().settings }
}

fn shown(resolved: &Resolved, key: &str) -> (Value, Source) {
    resolved.entries().find(|entry| entry.key == key).map(|entry| (entry.value, entry.source)).unwrap()
}

#[test]
fn defaults_are_close_to_open_and_durable() {
    let defaults = settings("");
    assert_eq!(defaults, Settings::default());
    assert_eq!((defaults.metadata_cache_ttl, defaults.metadata_cache_negative_ttl), (Duration::ZERO, Duration::ZERO));
    assert_eq!((defaults.durability, defaults.policy), (Durability::Store, Policy::Lru));
    assert_eq!((defaults.cache_size, defaults.rename_dir_limit, defaults.buffer_size), (None, None, 96 << 20));
    assert!(defaults.implicit_dirs && !defaults.read_only);
}

#[test]
fn each_source_beats_the_weaker_ones() {
    let size = |resolved: Result<Resolved, _>| shown(&resolved.unwrap(), "metadata-cache.stat-cache-max-size-mb");
    let yaml = "metadata-cache: {stat-cache-max-size-mb: 1}";
    let env = [("FOREBAY_STAT_CACHE_MAX_SIZE_MB", "2"), ("FOREBAY_DIR", "not an option")];
    let presets = "--machine-type a3-highgpu-8g --profile aiml-training";
    assert_eq!(size(flags("--machine-type n2-standard-4")), (json!(34), Source::Default));
    assert_eq!(size(flags("--machine-type a3-highgpu-8g")), (json!(1024), Source::Machine));
    assert_eq!(size(flags(presets)), (json!(-1), Source::Profile));
    assert_eq!(size(with_file(yaml, presets, &[])), (json!(1), Source::File));
    assert_eq!(size(with_file(yaml, presets, &env)), (json!(2), Source::Env));
    let default_written = format!("{presets} --stat-cache-max-size-mb 34");
    assert_eq!(size(with_file(yaml, &default_written, &env)), (json!(34), Source::Flag));
    assert_eq!(settings(presets).rename_dir_limit, Some(200_000), "a profile and a machine add up");
}

#[test]
fn profiles_have_gcsfuses_values() {
    let endless = Settings {
        metadata_cache_ttl: Duration::MAX,
        stat_cache_max_size: None,
        type_cache_max_size: None,
        ..Settings::default()
    };
    let whole_files = Settings { file_cache_cache_file_for_range_read: true, ..endless.clone() };
    for (name, expected) in [
        ("aiml-training", Settings { policy: Policy::Epoch, ..endless }),
        ("aiml-serving", Settings { kernel_list_cache_ttl: Duration::MAX, ..whole_files.clone() }),
        ("aiml-checkpointing", Settings { rename_dir_limit: Some(200_000), ..whole_files }),
        ("burst-checkpoint", Settings { durability: Durability::Node, ..Settings::default() }),
    ] {
        let expected = Settings { profile: name.parse().ok(), ..expected };
        assert_eq!(settings(&format!("--profile {name}")), expected);
        assert_eq!(settings(&format!("-o profile={name}")), expected);
        assert_eq!(file_settings(format!("profile: {name}")), expected);
        assert_eq!(resolve::<&str>(&[], &[("FOREBAY_PROFILE", name)]).unwrap().settings, expected);
    }
}

#[test]
fn what_is_shown_reads_back_as_yaml() {
    let resolved = flags(
        "--profile aiml-serving --cache-size 3G --deadline 1900000000 --file-mode 400 --max-retry-sleep 1500ms \
         -o allow_other --limit-ops-per-sec 0.5 --uid 7 --only-dir a/b --cache-dir c --http-client-timeout 1.5h",
    );
    let resolved = resolved.unwrap();
    for other_name in ["cache-size", "file-cache.max-size-mb"] {
        let entries = resolved.entries().filter(|entry| entry.key != other_name);
        let yaml: String = entries.map(|entry| format!("{}: {}\n", entry.key, entry.value)).collect();
        assert_eq!(file_settings(yaml), resolved.settings);
    }
}

#[test]
fn mount_lists_take_both_spellings_and_keep_the_kernels_options() {
    let fstab = "-o defaults,_netdev,ro,rw,x-systemd.after=a:b,,dir_mode=777,allow_other,implicit_dirs=false,\
                 custom_endpoint=http://h:1/?a=b --o noexec";
    let kubernetes = "-o read-only,file-system:dir-mode:777,o=allow_other,implicit-dirs:false,\
                      gcs-connection:custom-endpoint:http://h:1/?a=b,o=noexec";
    let expected = Settings {
        read_only: true,
        dir_mode: 0o777,
        implicit_dirs: false,
        custom_endpoint: Some("http://h:1/?a=b".into()),
        fuse_options: vec!["allow_other".into(), "noexec".into()],
        ..Settings::default()
    };
    assert_eq!(settings(fstab), expected);
    assert_eq!(settings(kubernetes), expected);
    let mixed = with_file("file-system:\n  fuse-options: [ro, allow_other]", "-o uid=3", &[]).unwrap().settings;
    assert_eq!((mixed.read_only, mixed.uid, mixed.fuse_options), (true, Some(3), vec!["allow_other".into()]));
}

#[test]
fn the_last_flag_wins_under_any_name() {
    assert_eq!(settings("--cache-size 1G --file-cache-max-size-mb -1").cache_size, None);
    assert_eq!(settings("--file-cache-max-size-mb 0 -o cache_size=1G").cache_size, Some(1 << 30));
    assert_eq!(settings("-o cache_size=1G --file-cache-max-size-mb 0").cache_size, Some(0));
    assert!(!settings("--read-only --read-only=false").read_only);
}

#[test]
fn sizes_are_exact() {
    for (text, bytes) in [("200GiB", 200 << 30), ("1.5T", 3 << 39), ("500MB", 500_000_000), ("5 gi", 5 << 30), ("7", 7)]
    {
        assert_eq!(parse_size(text), Ok(bytes));
    }
    for text in ["", "G", ".", "1,5G", "1.2.3G", "-1G", "1X", "1GiBs", "8192P", "1e9"] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn deadlines_come_in_three_forms_or_from_slurm() {
    let instant = Some(UNIX_EPOCH + Duration::from_secs(1_893_456_000));
    assert_eq!(settings("--deadline 1893456000").deadline, instant);
    assert_eq!(settings("--deadline 2030-01-01T01:00:00+01:00").deadline, instant);
    let slurm = |flags: &[&str], end| resolve(flags, &[("SLURM_JOB_END_TIME", end)]).unwrap().settings.deadline;
    assert_eq!(slurm(&[], "1893456000"), instant);
    assert_eq!(slurm(&[], "0"), None);
    let earliest = SystemTime::now() + Duration::from_secs(9000);
    let deadline = slurm(&["--deadline", "2h30m"], "1893456000").unwrap();
    assert!((earliest..=SystemTime::now() + Duration::from_secs(9000)).contains(&deadline));
}

#[test]
fn paths_are_absolute_and_reach_a_daemon_byte_for_byte() {
    let flags = [&b"-ocache_dir=caf\xe9"[..], b"--log-file=~/\xff", b"--only-dir=/../a//x/../\xfe/"];
    let settings = resolve(&flags.map(OsStr::from_bytes), &[("HOME", "/home/u"), ("FOREBAY_PROFILE", "aiml-serving")]);
    let settings = settings.unwrap().settings;
    let path = |bytes| Path::new(OsStr::from_bytes(bytes));
    assert_eq!(settings.cache_dir, Some(std::env::current_dir().unwrap().join(path(b"caf\xe9"))));
    assert_eq!(settings.log_file.as_deref(), Some(path(b"/home/u/\xff")));
    assert_eq!(settings.only_dir.as_deref(), Some(path(b"a/\xfe")));
    assert_eq!(serde_json::from_slice::<Settings>(&serde_json::to_vec(&settings).unwrap()).unwrap(), settings);
}

#[test]
fn files_are_read_as_people_save_them() {
    let clean = "metadata-cache:\n  ttl-secs: 5\nfile-system:\n  dir-mode: 0750\n";
    let expected = Settings { metadata_cache_ttl: Duration::from_secs(5), dir_mode: 0o750, ..Settings::default() };
    for yaml in [
        clean.into(),
        format!("\u{feff}{}", clean.replace('\n', "\r\n\r\n")).into_bytes(),
        format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect(),
        [b"# caf\xe9\n---\nlogging:\ncache-dir:\n", clean.to_uppercase().as_bytes()].concat(),
        b"metadata-cache.ttl-secs: '5'\nfile-system: {dir-mode: 750}".into(),
        b"metadata-cache.ttl-secs: 5\nfile-system.dir-mode: 488".into(),
    ] {
        assert_eq!(file_settings(yaml), expected);
    }
    assert_eq!(file_settings(""), Settings::default());
    assert_eq!(file_settings("file-system: {uid: &me 9, gid: *me}").gid, Some(9));
}

#[test]
fn mistakes_name_their_place_and_their_cure() {
    let file = |yaml: &str| with_file(yaml, "", &[]);
    for (result, place, cure) in [
        (file("\nmetadata-cache:\n  ttl-sec: 1"), "FILE:3: ", "mean 'metadata-cache.ttl-secs'"),
        (file("implicit_dirs: true"), "FILE:1: ", "mean 'implicit-dirs'"),
        (file("log-file: x"), "FILE:1: ", "mean 'logging.file-path'"),
        (file("metadata-cache:\nttl-secs: 1"), "FILE:2: ", "mean 'metadata-cache.ttl-secs'"),
        (file("\nprofile: aiml-trainig"), "FILE:2: profile", "mean 'aiml-training'"),
        (file("foreground: yes"), "FILE:1: foreground", "true or false"),
        (file("file-system.file-mode: 420"), "FILE:1: ", "0420 or 0644"),
        (file("cache-size: 1G\nfile-cache.max-size-mb: 5"), "FILE:2: ", "already set by FILE:1"),
        (file("tier: ssd\n---\npolicy: lru"), "FILE:3: ", "second document"),
        (file("tier: ssd\n\0policy: lru"), "FILE:2: ", "UTF-8"),
        (file("config-file: other"), "FILE:1: ", "merge"),
        (file("tier: [ssd"), "FILE:1: ", "one value"),
        (with_file("tier: disk", "--tier ssd", &[]), "FILE:1: tier", "ssd, memory"),
        (flags("--config-file /dev/zero"), "/dev/zero: ", "1 MiB"),
        (flags("--config-file /missing"), "/missing: ", "cannot read"),
        (flags("-o alow_other"), "-o: ", "mean 'allow_other'"),
        (flags("-o metadata-cache:tl-secs:1"), "-o: ", "mean 'metadata-cache:ttl-secs'"),
        (flags("-o allow_other=false"), "-o: ", "no value"),
        (flags("-o cache_dir"), "-o: ", "needs a value"),
        (flags("--cache-size 200"), "--cache-size: ", "with the unit"),
        (flags("--buffer-size 15MiB"), "--buffer-size: ", "16MiB"),
        (flags("--deadline 3600"), "--deadline: ", "2h30m"),
        (flags("--deadline 2030-01-01T00:00:00"), "--deadline: ", "zone"),
        (flags("--metadata-cache-ttl-secs -2"), "--metadata-cache-ttl-secs: ", "-1 or more"),
        (flags("--file-cache-include-regex ("), "--file-cache-include-regex: ", "unclosed group"),
        (resolve::<&str>(&[], &[("FOREBAY_POLICY", "lr\nu")]), "FOREBAY_POLICY: ", "mean 'lru'"),
    ] {
        let error = result.unwrap_err();
        assert!(error.starts_with(place) && error.contains(cure) && !error.contains('\n'), "{error}");
    }
}

#[test]
#[ignore = "needs ../shared"]
fn real_fstab_lines_and_a_real_file_resolve() {
    let configs = Path::new(&std::env::var_os("FOREBAY_SHARED").unwrap()).join("gcsfuse-configs");
    let read = |name: &str| std::fs::read_to_string(configs.join(name)).unwrap();
    for name in ["slurm-a3ultra-general", "slurm-a3ultra-checkpointing", "slurm-a3ultra-serving", "storage-client"] {
        let settings = resolve(&["-o", &read(&format!("{name}.fstab"))], &[]).unwrap().settings;
        assert_eq!((settings.dir_mode, settings.fuse_options), (0o777, vec!["allow_other".into()]));
    }
    assert_eq!(resolve(&["-o", &read("gke-maxtext.csi")], &[]).unwrap().settings.kernel_list_cache_ttl, Duration::MAX);
    assert_eq!(file_settings(read("sample-training.yaml")).metadata_cache_ttl, Duration::MAX);
}

/// Text made of the pieces that the parsers look for.
fn near_misses() -> impl Strategy<Value = Vec<u8>> {
    let pieces = "file-system|fuse-options|uid|dir-mode|deadline|cache-size|o|ro|fsname|:|: |=|,|\n|\n  |- |[|]|{|}|&a |\
                  *a|---|'|\"|#|!!str |? |0|1|9999999999|-|.|h|s|GiB|é|~|2030-01-01T00:00:00Z";
    let piece = prop::sample::select(pieces.split('|').map(|piece| piece.as_bytes().to_vec()).collect::<Vec<_>>());
    let piece = prop_oneof![20 => piece, 1 => any::<u8>().prop_map(|byte| vec![byte])];
    prop::collection::vec(piece, 0..10).prop_map(|pieces| pieces.concat())
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 600, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn any_text_gives_settings_or_one_line(text in near_misses(), row in any::<prop::sample::Index>()) {
        let keys: Vec<_> = Resolved::default().entries().map(|entry| entry.key.replace('.', ":")).collect();
        let list = |prefix: &str| [OsString::from("-o"), OsStr::from_bytes(&[prefix.as_bytes(), &text].concat()).into()];
        for result in [with_file(&text, "", &[]), resolve(&list(","), &[]), resolve(&list(&format!("{}:", row.get(&keys))), &[])] {
            match result {
                Ok(resolved) => {
                    prop_assert_eq!(resolved.entries().count(), keys.len());
                    let sent = serde_json::to_vec(&resolved.settings).unwrap();
                    prop_assert_eq!(serde_json::from_slice::<Settings>(&sent).unwrap(), resolved.settings);
                }
                Err(error) => prop_assert!(!error.contains(['\n', '\r'])),
            }
        }
    }
}
