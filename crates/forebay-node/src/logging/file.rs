//! A log file that is set aside as `FILE.1` when it is full.

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

pub(super) struct LogFile {
    path: PathBuf,
    file: File,
    bytes_max: u64,
    backups_max: Option<u32>,
}

fn open(path: &Path) -> io::Result<File> {
    File::options().append(true).create(true).mode(0o600).open(path)
}

impl LogFile {
    pub fn open(path: &Path, bytes_max: u64, backups_max: Option<u32>) -> io::Result<Self> {
        Ok(Self { path: path.into(), file: open(path)?, bytes_max, backups_max })
    }

    fn rotate(&mut self) -> io::Result<()> {
        let backup = |number: u32| self.path.with_added_extension(number.to_string());
        let found = fs::symlink_metadata(&self.path).ok();
        // Another daemon may have done it already, and a link such as /dev/stdout is not ours to rename.
        if found.as_ref().map(MetadataExt::ino) == Some(self.file.metadata()?.ino()) {
            let last = self.backups_max.unwrap_or(u32::MAX);
            let free = (1..last).find(|number| !backup(*number).exists()).unwrap_or(last);
            (1..free).rev().try_for_each(|number| fs::rename(backup(number), backup(number + 1)))?;
            fs::rename(&self.path, backup(1))?;
        }
        self.file = open(&self.path)?;
        Ok(())
    }
}

impl Write for LogFile {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let size = self.file.metadata()?.len();
        if size > 0 && size + line.len() as u64 > self.bytes_max {
            // A long log is better than a lost line.
            let _ = self.rotate();
        }
        self.file.write(line)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_newest_files_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let mut log = LogFile::open(&folder.path().join("a.log"), 4, Some(2)).unwrap();
        (1..=9).for_each(|number| log.write_all(format!("{number}\n").as_bytes()).unwrap());
        let texts = ["a.log", "a.log.1", "a.log.2"].map(|name| fs::read_to_string(folder.path().join(name)).unwrap());
        assert_eq!(texts, ["9\n", "7\n8\n", "5\n6\n"]);
        assert_eq!(fs::read_dir(&folder).unwrap().count(), 3);
    }
}
