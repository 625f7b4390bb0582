//! The checker and its mends. `tests/test_adios.py` holds them against the real library.

use forebay_adios::{ConfigFile, Job, Kind, Plan, Request, Version, lustre::Target};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

fn file(text: &str) -> ConfigFile {
    ConfigFile::new(if text.starts_with('<') { "a.xml" } else { "a.yaml" }, text.as_bytes())
}

fn fixed(text: &str) -> String {
    file(text).fix(Version::NEWEST).unwrap().text().into()
}

#[test]
fn each_rule_gives_its_kind_and_its_replacement() {
    use Kind::*;
    for (version, engine, expected) in [
        ("2.12", "Type: BP5, BurstBufferPath: /tmp", Some((Unsafe, "remove it"))),
        ("2.12", "Type: BP4, BurstBufferPath: /tmp", None),
        ("2.12", "Type: BP4, BurstBufferPath: /Tmp", Some((Misread, "'/tmp'"))),
        ("2.8", "Type: BPFile, SubStreams: 4", None),
        ("2.9", "Type: BPFile, SubStreams: 4", Some((Ignored, "write NumSubFiles"))),
        ("2.8", "CollectiveMetadata: off", Some((Unsafe, "no variables"))),
        ("2.10.2", "CollectiveMetadata: off", Some((Ignored, "never uses it"))),
        ("2.9", "FlattenSteps: on", Some((Ignored, "from 2.10"))),
        ("2.10", "AggregationType: DataSizeBased", Some((Misread, "throw"))),
        ("2.12", "SubStreams: 4, NumSubFiles: 8", Some((Ignored, "already given"))),
        ("2.12", "StripeSize: 1073741824", Some((Misread, "write 67108864"))),
        ("2.12", "NumSubFiles: -1", Some((Misread, "4294967295"))),
        ("2.12", "GrowthFactor: '1,5'", Some((Misread, "read as 1;"))),
        ("2.12", "NumAggregators: 4", Some((Note, "each node"))),
        ("2.12", "NumAggregators: 4, NumSubFiles: 8", Some((Misread, "capped"))),
        ("2.12", "AggregationType: EveryoneWrites, NumAggregators: 4, NumSubFiles: 2", Some((Ignored, "one file"))),
        ("2.12", "Type: BP4, NumAggregators: 4, SubStreams: 2", Some((Ignored, "SubStreams on line 1"))),
        ("2.12", "InitialBufferSize: 1GB, BufferVType: MALLOC", None),
        ("2.12", "Type: SST, queuelimit: 1", Some((Ignored, "write QueueLimit"))),
        ("2.12", "Type: SST, OpenTimeoutSecs: 60.0", None),
        ("2.12", "Type: SST, MaxBufferSize: 1GB", Some((Ignored, "BP4"))),
        ("2.12", "Type: SST, MaxBufferSize: 1GB, MarshalMethod: bp", None),
        ("2.12", "Type: HDF5, H5ChunkVar: T", Some((Ignored, "write H5ChunkVars"))),
        ("2.12", "Type: HDF5, H5CollectiveMPIO: True", Some((Misread, "read as false"))),
        ("2.12", "Type: Plugin, Anything: 1", Some((Note, "checked none"))),
        ("2.12", "S3SecretKy: hush", Some((Ignored, "write S3SecretKey"))),
    ] {
        let findings = file(&format!("- {{IO: x, Engine: {{{engine}}}}}")).check(version.parse().unwrap()).unwrap();
        assert_eq!(findings.first().map(|finding| finding.kind), expected.map(|(kind, _)| kind), "{engine}");
        if let Some((_, words)) = expected {
            let message = &findings[0].message;
            assert!(message.contains(words) && !message.contains("hush"), "{engine}: {message}");
        }
    }
}

#[test]
fn transports_and_operations_are_checked_too() {
    let text = "<adios-config><io name='a'><transport type='File'>\n<parameter key='library' value='posx'/>\n\
                <parameter key='SubStreams' value='1'/></transport><variable name='v'>\n<operation operator='z'/>\
                </variable></io></adios-config>";
    let found: Vec<_> = file(text).check(Version::NEWEST).unwrap().iter().map(|each| (each.line, each.kind)).collect();
    assert_eq!(found, [(2, Kind::Misread), (3, Kind::Ignored), (4, Kind::Misread)]);
}

#[test]
fn a_mend_changes_only_what_is_at_fault() {
    let xml = "<adios-config>\r\n <!-- é -- -->\r\n <io name='a'><engine type='BP5'>\r\n  \
               <parameter value='32' key='SubStreams'/> <!-- OSTs -->\r\n  \
               <parameter key='BurstBufferPath' value='/a---b'/>\r\n </engine></io></adios-config>";
    let expected = xml.replace("SubStreams", "NumSubFiles").replace("<parameter key", "<!-- <parameter key");
    assert_eq!(fixed(xml), expected.replace("---b'/>", "- - -b'/> -->"));

    let yaml = "# é\n- IO: é\n  engine:  # why\n    maxshmsize: \"1.5GiB\"  # big\n    Profile: off # quiet\n";
    let expected = "# é\n- IO: é\n  Engine:  # why\n    maxshmsize: \"1536MB\"  # big\n    # Profile: off # quiet\n";
    assert_eq!(fixed(yaml), expected);
}

#[test]
fn keys_of_the_engine_that_was_meant_are_kept() {
    let yaml = "- IO: x\n  Engine: {type: SST, marshalmethod: BP, QueueLimit: 1, MaxBufferSize: 1GB}";
    assert_eq!(fixed(yaml), yaml.replace("type", "Type").replace("marshalmethod", "MarshalMethod"));
    let xml = "<adios-config><io name='x'><engine Type='BP4'><parameter key='SubStreams' value='2'/>\
               <parameter key='Profile' value='off'/></engine></io></adios-config>";
    assert_eq!(fixed(xml), xml.replace("Type", "type"));
}

#[test]
fn what_only_the_user_can_know_is_left_alone() {
    for engine in ["NumSubFiles: '1,024'", "NumSubFiles: 4k", "AsyncWrite: throttled", "Profile: &a on, NodeLocal: *a"]
    {
        let text = format!("- IO: x\n  Engine: {{{engine}}}");
        assert_eq!(fixed(&text), text);
        assert!(file(&text).check(Version::NEWEST).unwrap()[0].is_fault());
    }
    let latin = ConfigFile::new("a.yaml", b"- IO: x\n# Jos\xe9\n");
    assert_eq!(latin.check(Version::NEWEST), Ok(vec![]));
    assert!(latin.fix(Version::NEWEST).unwrap_err().to_string().starts_with("a.yaml:2: "));
}

#[test]
fn a_bom_crlf_or_utf16_changes_nothing() {
    for text in ["<a>\n<io name='x'/>\n</a>", "- IO: x\n  Engine:\n    Profile: off\n"] {
        let saved = format!("\u{feff}{}", text.replace('\n', "\r\n"));
        let name = if text.starts_with('<') { "a.xml" } else { "a.yaml" };
        for bytes in [saved.clone().into_bytes(), saved.encode_utf16().flat_map(u16::to_le_bytes).collect()] {
            assert_eq!(
                ConfigFile::new(name, &bytes).fix(Version::NEWEST).unwrap().text(),
                fixed(text).replace('\n', "\r\n")
            );
        }
    }
}

#[test]
fn broken_and_outsized_files_are_refused_with_their_line() {
    let keys: String = (0..300).map(|n| format!("k{n}: 1, ")).collect();
    let aliases = format!("- {{IO: a, Engine: &e {{{keys}}}}}\n{}", "- {IO: a, Engine: *e}\n".repeat(300));
    for (text, start) in [
        ("<adios-config>\n<io name='a'>\n</adios-config>", "a.xml:3: not XML"),
        ("<adios-config>\n<io name=a/></adios-config>", "a.xml:2: not XML"),
        ("<adios-config>\n<io name='a'>", "a.xml:2: <io> is never closed"),
        (&"<a>".repeat(100_000), "a.xml:1: elements nest"),
        ("IO: a\nEngine: {}", "a.yaml:1: an ADIOS2 config is a list"),
        ("- IO: a\n\0- IO: b", "a.yaml:2: this is not plain text"),
        (&"- ".repeat(100_000), "a.yaml:1: "),
        (&aliases, "a.yaml:1: more than 50000 settings"),
    ] {
        let error = file(text).check(Version::NEWEST).unwrap_err().to_string();
        assert!(error.starts_with(start), "{error}");
    }
}

const XML: &str = "<adios-config>\n<!-- kept -->\n<operator name='z' type='zfp'/>\n<io name='é'>\n<engine type='BP5'>\n\
                   <parameter key='SubStreams' value='1e3'/>\n<parameter name='Profile' value='on'></parameter>\n</engine>\n\
                   <parameter key='MaxShmSize' value='1T'/>\n<variable name='v'><operation operator='z'/></variable>\n\
                   </io>\n</adios-config>";
const YAML: &str = "- IO: é\n  Engine: &e\n    type: BP4\n    NumSubFiles: '1e3' # kept\n    QueueLimit: 1\n  \
                    Transports: [{Type: File, Library: posx}]\n  Variables:\n  - {Variable: v, Operations: [{Type: z}]}\n\
                    - IO: é\n  engine: {AggregatorRatio: 0, Profile: yes, a: b}\n- {IO: é, Engine: *e}\n";

/// A good file with a few pieces cut out or put in.
fn damaged() -> impl Strategy<Value = (&'static str, String)> {
    let pieces = "|<|>|/>|'|\"|=|&|&#|<!--|-->|<![CDATA[|<!DOCTYPE a [|<?|<io>|</io>|<engine/>|\n|\r|\n  |- |: |,|{|}|[|]|\
                  &a |*a|*e|? |!t |---\n|~|>\n|#|é|\u{feff}|\t|-|9999999999999999999999|e9|inf";
    let change =
        (any::<prop::sample::Index>(), 0..12_usize, prop::sample::select(pieces.split('|').collect::<Vec<_>>()));
    (prop::sample::select(vec![("a.xml", XML), ("a.yaml", YAML)]), prop::collection::vec(change, 0..4)).prop_map(
        |((name, text), changes)| {
            let mut chars: Vec<char> = text.chars().collect();
            for (at, cut, piece) in changes {
                let start = at.index(chars.len());
                chars.splice(start..chars.len().min(start + cut.saturating_sub(5)), piece.chars());
            }
            (name, chars.into_iter().collect())
        },
    )
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn a_damaged_file_is_refused_in_one_line_or_mended_for_good(files in prop::collection::vec(damaged(), 6)) {
        for (name, text) in files {
            let file = ConfigFile::new(name, text.as_bytes());
            let findings = match file.check(Version::NEWEST) {
                Ok(findings) => findings,
                Err(error) => {
                    prop_assert!(error.to_string().starts_with(name) && !error.to_string().contains('\n'));
                    continue;
                }
            };
            let lines = 1..=text.split(['\n', '\r']).count() + 1;
            prop_assert!(findings.iter().all(|each| lines.contains(&each.line) && !each.to_string().contains('\n')));
            let mended = file.fix(Version::NEWEST).unwrap();
            prop_assert_eq!(mended.text().contains("kept"), text.contains("kept"));
            let again = mended.fix(Version::NEWEST).unwrap();
            prop_assert_eq!(again.text(), mended.text());

            let plan = Plan::new(Request {
                job: Job { nodes: 3, ranks_per_node: 4, bytes: 1 << 40 },
                target: Target::with_osts(5),
                version: Version::NEWEST,
                config: Some(&mended),
                io: None,
                files: None,
                memory_bytes: None,
                directory: None,
            });
            prop_assert!(plan.ok().is_none_or(|plan| plan.to_string().contains("3 data files of BP5")));
        }
    }
}
