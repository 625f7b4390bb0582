//! Makes a frozen layer the file's next version.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use forebay_origin::{Error, Meta, Result, past_second};
use rustix::io::Errno;

use super::expect;
use super::upload::Route;
use crate::Drain;
use crate::core::refusal;
use crate::model::{Base, FileId, Record, Role, Seq};

/// What has to be known of a layer to land it.
pub(super) struct Job {
    pub op: Seq,
    pub file: FileId,
    pub layer: Seq,
    /// Where it lands.
    pub path: PathBuf,
    pub base: Option<Base>,
    pub meta: Meta,
    pub size: u64,
    pub keep: u64,
    pub has_evicted: bool,
    target: Option<PathBuf>,
    route: Route,
    is_one_request: bool,
}

impl Drain {
    pub(super) async fn publish(self: &Arc<Self>, op: Seq, file: FileId, path: &Path) -> Result<()> {
        self.wait_for_sender(file).await?;
        let Some(job) = self.job(op, file, path) else { return self.conclude(op, Vec::new()) };
        match self.commit(&job).await {
            Err(error @ (Error::Changed | Error::NotFound)) => {
                let stamp = job.meta.stamp.filter(|_| job.route != Route::Meta);
                if let Some(stamp) = stamp
                    && let Some(attr) = self.origin.find_stamp(&job.path, stamp).await?
                {
                    return self.conclude_file(op, file, Base { path: job.path.into(), attr }, None, None).await;
                }
                match error {
                    Error::Changed => self.settle_publish(&job, job.route == Route::Meta).await,
                    // Nobody has its bytes, so a note of it would stop every later mount.
                    _ if self.core.lock().model.job.role == Role::Swap => {
                        self.note_conflict(op, path, "did not land, since its staged copy has gone".into());
                        self.conclude(op, Vec::new())
                    }
                    _ if job.has_evicted || job.is_one_request => {
                        Err(refusal(Errno::IO, "the origin has dropped its upload"))
                    }
                    _ => self.restart(&job).and(Err(Error::Unavailable("the origin has dropped its upload".into()))),
                }
            }
            landed => landed,
        }
    }

    pub(super) fn restart(&self, job: &Job) -> Result<()> {
        let mut core = self.core.lock();
        let at = core.model.tick();
        Ok(core.record(Record::Restart { file: job.file, layer: job.layer, at })?)
    }

    fn job(&self, op: Seq, id: FileId, path: &Path) -> Option<Job> {
        let core = self.core.lock();
        let (file, layer) = core.model.published_by(op)?;
        Some(Job {
            op,
            file: id,
            layer: layer.id,
            path: file.diverted.as_ref().map_or(path, Path::new).into(),
            base: file.base.clone(),
            meta: core.meta(file, layer),
            size: layer.size,
            keep: layer.keep,
            has_evicted: layer.has_evicted(0..layer.size, &core.model.parts),
            target: file.target.clone().map(Into::into),
            route: self.route(file, layer),
            is_one_request: layer.upload.is_none() && layer.size <= core.model.parts.first_bytes,
        })
    }

    async fn commit(self: &Arc<Self>, job: &Job) -> Result<()> {
        let (path, expect, object) = (&*job.path, expect(job.base.as_ref(), &job.path), self.object(job.layer));
        if job.route == Route::Whole && !job.is_one_request {
            self.send_rest(job.file, path).await?;
        }
        if job.route == Route::Whole {
            self.outlast_tick(job).await;
        }
        let _landing = self.landing.read().await;
        let attr = match job.route {
            Route::Symlink => {
                self.origin.symlink(path, job.target.as_deref().unwrap_or(path), &job.meta, &expect).await?
            }
            Route::Meta => self.origin.set_meta(path, &job.meta, &expect).await?,
            Route::Patch => self.patch(job).await?,
            Route::Whole if job.is_one_request => {
                let _memory = self.take_memory(job.size).await;
                let reading = {
                    let core = self.core.lock();
                    core.model.published_by(job.op).map(|(file, layer)| core.reading(file, layer, 0..job.size))
                };
                let bytes = self.gather(reading.ok_or(Error::NotFound)?).await?;
                tokio::join!(
                    self.origin.put(path, bytes.clone(), &job.meta, &expect),
                    self.offer(path, object, 0, bytes, true)
                )
                .0?
            }
            Route::Whole => {
                let upload = self.core.lock().model.layer(job.file, job.layer).and_then(|layer| layer.upload.clone());
                let mut upload = upload.ok_or(Error::NotFound)?;
                upload.id.restate(job.meta);
                self.origin.finish_upload(&upload.id, &upload.parts.into_values().collect::<Vec<_>>(), &expect).await?
            }
        };
        let same_as = job.base.clone().filter(|_| job.route == Route::Meta);
        let written = (job.route == Route::Whole).then_some(object);
        self.conclude_file(job.op, job.file, Base { path: path.into(), attr }, same_as, written).await
    }

    /// On a directory, what we wrote can stay cached only if any later write would give the file another time.
    async fn outlast_tick(&self, job: &Job) {
        let Some(modified) = job.meta.modified.filter(|_| self.origin.in_place().is_some()) else { return };
        let has_whole_seconds = || async {
            self.find(Path::new("")).await.ok().flatten().is_some_and(|root| past_second(root.modified).is_zero())
        };
        let age = SystemTime::now().duration_since(modified).unwrap_or(Duration::MAX);
        // The kernel's clock for files lags by up to a jiffy.
        let mut tick = Duration::from_millis(20);
        if age < Duration::from_secs(1) + tick - past_second(modified) && has_whole_seconds().await {
            tick += Duration::from_secs(1) - past_second(modified);
        }
        if age < tick {
            tokio::time::sleep(tick - age).await;
        }
    }
}
