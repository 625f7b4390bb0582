//! Each engine's parameters, from the source of ADIOS2 2.8.3, 2.9.2, 2.10.2, 2.11.0 and 2.12.1. For engines other than
//! BP3, BP4, BP5 and SST only 2.12.1 was read.

use crate::engine::{Engine, Version};
use crate::value::Type::{self, *};
use crate::value::{Bools, Unit};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Use {
    Always,
    ByReaders,
    /// Parsed, and never looked at again.
    Never,
    /// Only when this other key has this value, or any value if the second string is empty.
    With(&'static str, &'static str),
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Parameter {
    pub name: &'static str,
    pub kind: Type,
    pub used: Use,
    /// The first and the last 2.x that have it.
    pub first: u8,
    pub last: u8,
}

const fn key(name: &'static str, kind: Type) -> Parameter {
    Parameter { name, kind, used: Use::Always, first: Version::OLDEST.minor, last: Version::NEWEST.minor }
}

impl Parameter {
    const fn since(self, first: u8) -> Self {
        Self { first, ..self }
    }

    const fn until(self, last: u8) -> Self {
        Self { last, ..self }
    }

    const fn reader(self) -> Self {
        Self { used: Use::ByReaders, ..self }
    }

    const fn unused(self) -> Self {
        Self { used: Use::Never, ..self }
    }

    const fn with(self, other: &'static str, value: &'static str) -> Self {
        Self { used: Use::With(other, value), ..self }
    }

    pub fn is_in(&self, version: Version) -> bool {
        (self.first..=self.last).contains(&version.minor)
    }
}

const INT: Type = Signed(Unit::Count);
const COUNT: Type = Unsigned(Unit::Count, u32::MAX as u64);
const BYTES: Type = Unsigned(Unit::Bytes, u32::MAX as u64);
const BOOL: Type = Bool(Bools::OnTrueYes);
const BP4_BOOL: Type = Bool(Bools::OnTrue);
const QUIET_BOOL: Type = Bool(Bools::TrueYes);
const AGGREGATIONS: &[&str] = &["TwoLevelShm", "EveryoneWrites", "EveryoneWritesSerial", "auto", "DataSizeBased"];

const BP5: &[Parameter] = &[
    key("OpenTimeoutSecs", Float(Unit::Seconds)).reader(),
    key("BeginStepPollingFrequencySecs", Float(Unit::Seconds)).reader(),
    key("StreamReader", BOOL).unused(),
    key("BurstBufferDrain", BOOL).with("BurstBufferPath", ""),
    key("BurstBufferPath", Text),
    key("NodeLocal", BOOL),
    key("verbose", INT),
    key("CollectiveMetadata", BOOL).until(10).unused(),
    key("NumAggregators", COUNT),
    key("AggregatorRatio", COUNT),
    key("NumSubFiles", COUNT),
    key("StripeSize", BYTES),
    key("DirectIO", BOOL),
    key("DirectIOAlignOffset", BYTES).with("DirectIO", "true"),
    key("DirectIOAlignBuffer", BYTES).with("DirectIO", "true"),
    key("AggregationType", Word(AGGREGATIONS.split_at(4).0)).until(10),
    key("AggregationType", Word(AGGREGATIONS)).since(11),
    key("AsyncOpen", BOOL),
    key("AsyncWrite", Word(&["true", "false", "sync", "naive", "guided", "auto", "on", "off"])),
    key("GrowthFactor", Float(Unit::Count)).with("BufferVType", "malloc"),
    key("InitialBufferSize", Size).with("BufferVType", "malloc"),
    key("MinDeferredSize", Size),
    key("BufferChunkSize", Size).with("BufferVType", "chunk"),
    key("MaxShmSize", Size).with("AggregationType", "TwoLevelShm"),
    key("BufferVType", Word(&["chunk", "malloc"])),
    key("AppendAfterSteps", INT),
    key("SelectSteps", Text).reader(),
    key("ReaderShortCircuitReads", BOOL).unused(),
    key("StatsLevel", COUNT),
    key("StatsBlockSize", Size).until(10).unused(),
    key("Threads", COUNT).since(9).reader(),
    key("UseOneTimeAttributes", BOOL).since(9),
    key("MaxOpenFilesAtOnce", COUNT).since(9).reader(),
    key("RemoteDataPath", Text).since(10).reader(),
    key("FlattenSteps", BOOL).since(10),
    key("IgnoreFlattenSteps", BOOL).since(10).reader(),
    key("MetadataThreads", COUNT).since(11).reader(),
    key("UseSelectiveMetadataAggregation", BOOL).since(11),
    key("OneLevelGatherRanksLimit", INT).since(11),
    key("RemoteHost", Text).since(11).reader(),
    key("UUID", Text).since(11).reader(),
    key("EnableWriterRerouting", BOOL).since(12),
    key("ReroutingThresholdFactor", Float(Unit::Count)).since(12).with("EnableWriterRerouting", "true"),
    key("TarInfo", Text).since(12).reader(),
    key("DataFileTransport", Text).since(12),
    key("S3Endpoint", Text).since(12).with("DataFileTransport", ""),
    key("S3Bucket", Text).since(12).with("DataFileTransport", ""),
    key("S3AccessKeyID", Text).since(12).with("DataFileTransport", ""),
    key("S3SecretKey", Text).since(12).with("DataFileTransport", ""),
    key("S3SessionToken", Text).since(12).with("DataFileTransport", ""),
    key("S3ObjectMode", Text).since(12).with("DataFileTransport", ""),
    key("S3DirectUploadThreshold", Text).since(12).with("DataFileTransport", ""),
];

/// BP3 and BP4 read these, and so does SST when it marshals with BP.
pub(crate) const BP_BUFFER: &[Parameter] = &[
    key("ProfileUnits", Word(&["Microseconds", "Milliseconds", "Seconds", "Minutes", "Hours"])),
    key("BufferGrowthFactor", Float(Unit::Count)),
    key("InitialBufferSize", Size),
    key("MaxBufferSize", Size),
    key("Threads", COUNT),
    key("StatsLevel", COUNT),
    key("StatsBlockSize", Unsigned(Unit::Bytes, u64::MAX)),
];

const BP3_AND_BP4: &[Parameter] = &[
    key("Profile", BP4_BOOL),
    key("AsyncOpen", BP4_BOOL),
    key("CollectiveMetadata", BP4_BOOL),
    key("FlushStepsCount", Unsigned(Unit::Count, u64::MAX)),
    key("SubStreams", INT),
    key("NumAggregators", INT),
    key("AggregatorRatio", INT),
    key("NodeLocal", BP4_BOOL),
    key("Node-Local", BP4_BOOL),
];

const BP4: &[Parameter] = &[
    key("OpenTimeoutSecs", Float(Unit::Seconds)).reader(),
    key("BeginStepPollingFrequencySecs", Float(Unit::Seconds)).reader(),
    key("StreamReader", BP4_BOOL).reader(),
    key("BurstBufferPath", Text),
    key("BurstBufferDrain", BP4_BOOL).with("BurstBufferPath", ""),
    key("BurstBufferVerbose", INT).with("BurstBufferPath", ""),
];

const SST: &[Parameter] = &[
    key("MarshalMethod", Word(&["BP5", "BP", "FFS"])),
    key("verbose", INT),
    key("RegistrationMethod", Word(&["File", "Screen"])),
    key("DataTransport", Text),
    key("WANDataTransport", Text),
    key("OpenTimeoutSecs", Signed(Unit::Seconds)),
    key("RendezvousReaderCount", INT),
    key("QueueLimit", INT),
    key("ReserveQueueLimit", INT),
    key("QueueFullPolicy", Word(&["Block", "Discard"])),
    key("FirstTimestepPrecious", BOOL),
    key("ControlTransport", Text),
    key("NetworkInterface", Text),
    key("ControlInterface", Text),
    key("DataInterface", Text),
    key("CPCommPattern", Word(&["Min", "Peer"])),
    key("CompressionMethod", Word(&["None", "ZFP"])),
    key("AlwaysProvideLatestTimestep", BOOL),
    key("SpeculativePreloadMode", Word(&["Auto", "On", "Off"])),
    key("SpecAutoNodeThreshold", INT),
    key("ReaderShortCircuitReads", BOOL),
    key("ControlModule", Text),
    key("StepDistributionMode", Word(&["AllToAll", "RoundRobin", "OnDemand"])).since(9),
    key("StatsLevel", INT).since(9),
    key("UseOneTimeAttributes", BOOL).since(9),
    key("RemoteGroup", Text).since(11),
];

const HDF5: &[Parameter] = &[
    key("H5CollectiveMPIO", Bool(Bools::LowerCaseTrueYes)),
    key("IdleH5Writer", Bool(Bools::LowerCaseTrueYes)),
    key("H5ChunkDim", Text),
    key("H5ChunkVars", Text),
];

const SSC: &[Parameter] = &[
    key("EngineMode", Word(&["generic", "naive"])),
    key("Threading", QUIET_BOOL),
    key("Verbose", INT),
    key("OpenTimeoutSecs", Signed(Unit::Seconds)),
];

const DATA_MAN: &[Parameter] = &[
    key("IPAddress", Text),
    key("Port", INT),
    key("Timeout", Signed(Unit::Seconds)),
    key("RendezvousReaderCount", INT),
    key("Threading", QUIET_BOOL),
    key("TransportMode", Text),
    key("MaxStepBufferSize", Unsigned(Unit::Bytes, u64::MAX)).reader(),
    key("CombiningSteps", INT),
    key("FloatAccuracy", Text),
    key("Monitor", QUIET_BOOL),
    key("Verbose", INT),
];

const INLINE: &[Parameter] = &[key("verbose", INT)];
const MHS: &[Parameter] = &[key("Tiers", INT)];
const DATA_SPACES: &[Parameter] = &[key("AppID", INT), key("AlwaysProvideLatestTimestep", Text)];

/// In every version.
pub(crate) fn of(engine: Engine) -> impl Iterator<Item = &'static Parameter> {
    let tables: &[&[Parameter]] = match engine {
        Engine::Bp3 => &[BP_BUFFER, BP3_AND_BP4],
        Engine::Bp4 => &[BP_BUFFER, BP3_AND_BP4, BP4],
        Engine::Bp5 => &[BP5],
        Engine::Sst => &[SST],
        Engine::Hdf5 => &[HDF5],
        Engine::Ssc => &[SSC],
        Engine::DataMan => &[DATA_MAN],
        Engine::Inline => &[INLINE],
        Engine::Mhs => &[MHS],
        Engine::DataSpaces => &[DATA_SPACES],
        Engine::Null | Engine::Other => &[],
    };
    tables.iter().copied().flatten()
}

/// This engine's name for another engine's key.
pub(crate) fn counterpart(engine: Engine, key: &str) -> Option<&'static str> {
    match (engine, key.to_ascii_lowercase().as_str()) {
        (Engine::Bp5, "substreams") => Some("NumSubFiles"),
        (Engine::Bp5, "buffergrowthfactor") => Some("GrowthFactor"),
        (Engine::Bp3 | Engine::Bp4, "numsubfiles") => Some("NumAggregators"),
        (Engine::Bp3 | Engine::Bp4, "growthfactor") => Some("BufferGrowthFactor"),
        _ => None,
    }
}

/// The default of each key that others depend on, where it is not empty or false.
pub(crate) fn default_of(name: &str) -> &'static str {
    match name {
        "BufferVType" => "chunk",
        "AggregationType" => "TwoLevelShm",
        _ => "",
    }
}
