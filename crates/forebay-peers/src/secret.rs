//! What a job's nodes know and nobody else does.

use std::fs::{DirBuilder, File};
use std::io::{self, Read, Write};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use ring::rand::SystemRandom;

/// A shorter one could be guessed from a single proof.
const BYTES_MIN: usize = 16;
const FILE_BYTES_MAX: u64 = 4096;

/// The key that peers prove. It cannot be printed.
pub struct Secret(pub(crate) Vec<u8>);

impl Secret {
    /// `FOREBAY_SECRET`, or else the file in the user's home, which is made if need be.
    pub fn find() -> io::Result<Self> {
        let (text, place) = match std::env::var_os("FOREBAY_SECRET").filter(|text| !text.is_empty()) {
            Some(text) => (text.into_vec(), "FOREBAY_SECRET"),
            None => {
                let explain = |error| {
                    io::Error::other(format!("cannot use ~/.forebay/secret: {error}; mend that, or set FOREBAY_SECRET"))
                };
                (home().and_then(|home| read_or_make(&home)).map_err(explain)?, "~/.forebay/secret")
            }
        };
        Self::new(&text).ok_or_else(|| {
            io::Error::other(format!("{place} is shorter than {BYTES_MIN} characters; use `openssl rand -hex 32`"))
        })
    }

    /// `None` if it is too short. Space around it does not count.
    pub fn new(text: &[u8]) -> Option<Self> {
        Some(Self(text.trim_ascii().into())).filter(|secret| secret.0.len() >= BYTES_MIN)
    }
}

/// Forebay's directory in the user's home, which all nodes of a cluster see.
pub(crate) fn home() -> io::Result<PathBuf> {
    let directory = std::env::home_dir().ok_or_else(|| io::Error::other("HOME is not set"))?.join(".forebay");
    make_directory(&directory).map(|()| directory)
}

pub(crate) fn make_directory(path: &Path) -> io::Result<()> {
    match DirBuilder::new().mode(0o700).create(path) {
        Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
        made => made,
    }
}

fn read_or_make(directory: &Path) -> io::Result<Vec<u8>> {
    let path = directory.join("secret");
    if !path.exists() {
        let random: [u8; 32] =
            ring::rand::generate(&SystemRandom::new()).map_err(|_| io::Error::other("no random numbers"))?.expose();
        let mut draft = tempfile::NamedTempFile::new_in(directory)?;
        writeln!(draft, "{}", random.map(|byte| format!("{byte:02x}")).concat())?;
        draft.as_file().sync_all()?;
        // All nodes may be doing this, and the first wins.
        match draft.persist_noclobber(&path) {
            Err(lost) if lost.error.kind() != io::ErrorKind::AlreadyExists => return Err(lost.error),
            _ => {}
        }
    }
    let (file, mut text) = (File::open(&path)?, Vec::new());
    if file.metadata()?.mode() & 0o077 != 0 {
        return Err(io::Error::other("others have access to it, so remove it to get a new one"));
    }
    file.take(FILE_BYTES_MAX).read_to_end(&mut text)?;
    Ok(text)
}
