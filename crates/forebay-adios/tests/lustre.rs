//! `lfs df`, in made-up examples of the forms that Lustre's source prints.

use std::path::Path;

use forebay_adios::lustre::Target;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

const DISKS: &str = "\
UUID                   1K-blocks        Used   Available Use% Mounted on
fs-MDT0000_UUID             9000        1000        8000  12% /mnt/my fs[MDT:0]
OST0000             : inactive device
fs-OST0001_UUID            80000       20000       60000  25% /mnt/my fs[OST:1]
fs-OST000a_UUID            80000       40000       40000  50% /mnt/my fs[OST:10] D
fs-OST000b_UUID            80000       20000       60000  25% /mnt/my fs[OST:11] DR
fs-OST000c_UUID     : Resource temporarily unavailable

filesystem_summary:       240000       80000      160000  33% /mnt/my fs
";
const FLASH: &str = "\
UUID                       bytes        Used   Available Use% Mounted on
nv-OST0000_UUID             3.6T        2.1T        1.5T  59% /mnt/flash[OST:0] f
";

fn parse(text: &str, directory: Option<&str>) -> Result<Target, String> {
    Target::parse("df", text.as_bytes(), directory.map(Path::new)).map_err(|error| error.to_string())
}

#[test]
fn only_osts_that_take_new_files_count() {
    let expected = Target { unusable_osts: 3, available_bytes: Some(100_000 << 10), ..Target::with_osts(2) };
    let pasted = format!("\u{feff}$ lfs df -v .\r\n{}", DISKS.replace('\n', "  \r\n    "));
    for text in [DISKS, &pasted, &DISKS.repeat(2), &DISKS.replace('\n', "\r")] {
        assert_eq!(parse(text, None), Ok(expected.clone()));
    }
    assert_eq!(parse(&DISKS.replace("1K-blocks", "Inodes"), None), Ok(Target { available_bytes: None, ..expected }));
}

#[test]
fn a_path_picks_one_of_several_file_systems() {
    let both = format!("{DISKS}\n{FLASH}");
    let flash = Target { is_flash: true, available_bytes: Some(3 << 39), ..Target::with_osts(1) };
    assert_eq!(parse(&both, Some("/mnt/flash/run")), Ok(flash));
    for directory in [None, Some("/mnt/flashy")] {
        assert!(parse(&both, directory).unwrap_err().contains("/mnt/flash, /mnt/my fs"));
    }
}

#[test]
fn output_that_cannot_be_counted_is_refused() {
    assert!(parse("", None).unwrap_err().contains("no working OST"));
    assert!(parse(&FLASH.replace("] f", "] N"), None).unwrap_err().contains("no OST takes"));
    for cut in ["[OST:1", "", "[OST:x]"] {
        assert!(parse(&DISKS.replace("[OST:10] D", cut), None).unwrap_err().starts_with("df:5: "));
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    #[test]
    fn damage_never_adds_an_ost(changes in prop::collection::vec((any::<prop::sample::Index>(), any::<u8>()), 1..20)) {
        let mut bytes = DISKS.as_bytes().to_vec();
        for (at, byte) in changes {
            *at.get_mut(&mut bytes) = byte;
            match Target::parse("df", &bytes, None) {
                Ok(target) => prop_assert!((1..=3).contains(&target.osts)),
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        }
    }
}
