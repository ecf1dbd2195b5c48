from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Kind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PING: _ClassVar[Kind]
    PUSH: _ClassVar[Kind]
    PULL: _ClassVar[Kind]
    PUSH_PULL: _ClassVar[Kind]
    PUSH_ROWS: _ClassVar[Kind]
    PULL_ROWS: _ClassVar[Kind]
    WRITE: _ClassVar[Kind]
    LOOKUP: _ClassVar[Kind]
    CREATE: _ClassVar[Kind]
    OPEN: _ClassVar[Kind]
    CONFIGURE: _ClassVar[Kind]
    SET_COUNTS: _ClassVar[Kind]
    BARRIER: _ClassVar[Kind]
    SEND: _ClassVar[Kind]
    RECEIVE: _ClassVar[Kind]
    WATCH: _ClassVar[Kind]
    COMMIT: _ClassVar[Kind]
    LOG: _ClassVar[Kind]
    ENTER: _ClassVar[Kind]
    NORMS: _ClassVar[Kind]
    CHECKPOINT: _ClassVar[Kind]
    RESTORE: _ClassVar[Kind]
    INQUIRE: _ClassVar[Kind]
    GOODBYE: _ClassVar[Kind]
    FLUSH: _ClassVar[Kind]
    DISCARD: _ClassVar[Kind]

class DType(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    FLOAT32: _ClassVar[DType]
    FLOAT64: _ClassVar[DType]
    FLOAT16: _ClassVar[DType]
    BFLOAT16: _ClassVar[DType]
    INT8: _ClassVar[DType]
    UINT8: _ClassVar[DType]
    INT32: _ClassVar[DType]
    INT64: _ClassVar[DType]

class Encoding(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    RAW: _ClassVar[Encoding]
    WIDE: _ClassVar[Encoding]
    AS_FLOAT16: _ClassVar[Encoding]
    AS_BFLOAT16: _ClassVar[Encoding]
    TWO_BIT: _ClassVar[Encoding]
    ONE_BIT: _ClassVar[Encoding]
    NONZERO: _ClassVar[Encoding]
PING: Kind
PUSH: Kind
PULL: Kind
PUSH_PULL: Kind
PUSH_ROWS: Kind
PULL_ROWS: Kind
WRITE: Kind
LOOKUP: Kind
CREATE: Kind
OPEN: Kind
CONFIGURE: Kind
SET_COUNTS: Kind
BARRIER: Kind
SEND: Kind
RECEIVE: Kind
WATCH: Kind
COMMIT: Kind
LOG: Kind
ENTER: Kind
NORMS: Kind
CHECKPOINT: Kind
RESTORE: Kind
INQUIRE: Kind
GOODBYE: Kind
FLUSH: Kind
DISCARD: Kind
FLOAT32: DType
FLOAT64: DType
FLOAT16: DType
BFLOAT16: DType
INT8: DType
UINT8: DType
INT32: DType
INT64: DType
RAW: Encoding
WIDE: Encoding
AS_FLOAT16: Encoding
AS_BFLOAT16: Encoding
TWO_BIT: Encoding
ONE_BIT: Encoding
NONZERO: Encoding

class JoinRequest(_message.Message):
    __slots__ = ("job", "rank", "num_workers", "worker", "asynchronous", "mean", "staleness", "min_workers", "servers", "server_index", "session", "server_instance", "run", "process", "is_replacement")
    JOB_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    NUM_WORKERS_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    ASYNCHRONOUS_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    STALENESS_FIELD_NUMBER: _ClassVar[int]
    MIN_WORKERS_FIELD_NUMBER: _ClassVar[int]
    SERVERS_FIELD_NUMBER: _ClassVar[int]
    SERVER_INDEX_FIELD_NUMBER: _ClassVar[int]
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SERVER_INSTANCE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    PROCESS_FIELD_NUMBER: _ClassVar[int]
    IS_REPLACEMENT_FIELD_NUMBER: _ClassVar[int]
    job: str
    rank: int
    num_workers: int
    worker: int
    asynchronous: bool
    mean: bool
    staleness: int
    min_workers: int
    servers: _containers.RepeatedScalarFieldContainer[str]
    server_index: int
    session: bytes
    server_instance: int
    run: int
    process: int
    is_replacement: bool
    def __init__(self, job: _Optional[str] = ..., rank: _Optional[int] = ..., num_workers: _Optional[int] = ..., worker: _Optional[int] = ..., asynchronous: bool = ..., mean: bool = ..., staleness: _Optional[int] = ..., min_workers: _Optional[int] = ..., servers: _Optional[_Iterable[str]] = ..., server_index: _Optional[int] = ..., session: _Optional[bytes] = ..., server_instance: _Optional[int] = ..., run: _Optional[int] = ..., process: _Optional[int] = ..., is_replacement: bool = ...) -> None: ...

class Welcome(_message.Message):
    __slots__ = ("session", "server_instance", "lane_port", "unix_socket", "host", "recoverable", "checkpoint_steps", "checkpoint_seconds", "saved_steps", "changes", "run")
    SESSION_FIELD_NUMBER: _ClassVar[int]
    SERVER_INSTANCE_FIELD_NUMBER: _ClassVar[int]
    LANE_PORT_FIELD_NUMBER: _ClassVar[int]
    UNIX_SOCKET_FIELD_NUMBER: _ClassVar[int]
    HOST_FIELD_NUMBER: _ClassVar[int]
    RECOVERABLE_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_STEPS_FIELD_NUMBER: _ClassVar[int]
    CHECKPOINT_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SAVED_STEPS_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    session: bytes
    server_instance: int
    lane_port: int
    unix_socket: str
    host: str
    recoverable: bool
    checkpoint_steps: int
    checkpoint_seconds: float
    saved_steps: _containers.RepeatedScalarFieldContainer[int]
    changes: int
    run: int
    def __init__(self, session: _Optional[bytes] = ..., server_instance: _Optional[int] = ..., lane_port: _Optional[int] = ..., unix_socket: _Optional[str] = ..., host: _Optional[str] = ..., recoverable: bool = ..., checkpoint_steps: _Optional[int] = ..., checkpoint_seconds: _Optional[float] = ..., saved_steps: _Optional[_Iterable[int]] = ..., changes: _Optional[int] = ..., run: _Optional[int] = ...) -> None: ...

class Request(_message.Message):
    __slots__ = ("payload", "payload_size", "id", "acknowledged", "kind", "parts", "arrays", "step", "learning_rate", "encoding", "threshold", "transaction", "row_count", "payload_offsets", "reply_offsets", "array", "keys", "wait", "dry_run", "optimizer", "generation", "peer", "writes", "relayed", "log", "norms", "period", "leaving", "error", "window_full", "planned_bytes")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    ARRAYS_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    ENCODING_FIELD_NUMBER: _ClassVar[int]
    THRESHOLD_FIELD_NUMBER: _ClassVar[int]
    TRANSACTION_FIELD_NUMBER: _ClassVar[int]
    ROW_COUNT_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    REPLY_OFFSETS_FIELD_NUMBER: _ClassVar[int]
    ARRAY_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    WAIT_FIELD_NUMBER: _ClassVar[int]
    DRY_RUN_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    RELAYED_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    LEAVING_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    WINDOW_FULL_FIELD_NUMBER: _ClassVar[int]
    PLANNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    payload_size: int
    id: int
    acknowledged: int
    kind: Kind
    parts: bytes
    arrays: int
    step: int
    learning_rate: float
    encoding: Encoding
    threshold: float
    transaction: int
    row_count: int
    payload_offsets: bytes
    reply_offsets: bytes
    array: str
    keys: _containers.RepeatedCompositeFieldContainer[Key]
    wait: bool
    dry_run: bool
    optimizer: Optimizer
    generation: int
    peer: int
    writes: bool
    relayed: int
    log: _containers.RepeatedCompositeFieldContainer[LogEntry]
    norms: _containers.RepeatedCompositeFieldContainer[Norms]
    period: int
    leaving: bool
    error: Error
    window_full: bool
    planned_bytes: int
    def __init__(self, payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., id: _Optional[int] = ..., acknowledged: _Optional[int] = ..., kind: _Optional[_Union[Kind, str]] = ..., parts: _Optional[bytes] = ..., arrays: _Optional[int] = ..., step: _Optional[int] = ..., learning_rate: _Optional[float] = ..., encoding: _Optional[_Union[Encoding, str]] = ..., threshold: _Optional[float] = ..., transaction: _Optional[int] = ..., row_count: _Optional[int] = ..., payload_offsets: _Optional[bytes] = ..., reply_offsets: _Optional[bytes] = ..., array: _Optional[str] = ..., keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ..., wait: bool = ..., dry_run: bool = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., generation: _Optional[int] = ..., peer: _Optional[int] = ..., writes: bool = ..., relayed: _Optional[int] = ..., log: _Optional[_Iterable[_Union[LogEntry, _Mapping]]] = ..., norms: _Optional[_Iterable[_Union[Norms, _Mapping]]] = ..., period: _Optional[int] = ..., leaving: bool = ..., error: _Optional[_Union[Error, _Mapping]] = ..., window_full: bool = ..., planned_bytes: _Optional[int] = ...) -> None: ...

class Reply(_message.Message):
    __slots__ = ("payload", "payload_size", "id", "acknowledged", "attached", "changed", "error", "version", "stalled", "keys", "state", "log", "norms", "waits", "planned_bytes")
    PAYLOAD_FIELD_NUMBER: _ClassVar[int]
    PAYLOAD_SIZE_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ACKNOWLEDGED_FIELD_NUMBER: _ClassVar[int]
    ATTACHED_FIELD_NUMBER: _ClassVar[int]
    CHANGED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    STALLED_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    LOG_FIELD_NUMBER: _ClassVar[int]
    NORMS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    PLANNED_BYTES_FIELD_NUMBER: _ClassVar[int]
    payload: bytes
    payload_size: int
    id: int
    acknowledged: int
    attached: bool
    changed: bool
    error: Error
    version: int
    stalled: bool
    keys: _containers.RepeatedCompositeFieldContainer[Key]
    state: JobState
    log: _containers.RepeatedCompositeFieldContainer[LogEntry]
    norms: _containers.RepeatedCompositeFieldContainer[Norms]
    waits: _containers.RepeatedScalarFieldContainer[str]
    planned_bytes: int
    def __init__(self, payload: _Optional[bytes] = ..., payload_size: _Optional[int] = ..., id: _Optional[int] = ..., acknowledged: _Optional[int] = ..., attached: bool = ..., changed: bool = ..., error: _Optional[_Union[Error, _Mapping]] = ..., version: _Optional[int] = ..., stalled: bool = ..., keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ..., state: _Optional[_Union[JobState, _Mapping]] = ..., log: _Optional[_Iterable[_Union[LogEntry, _Mapping]]] = ..., norms: _Optional[_Iterable[_Union[Norms, _Mapping]]] = ..., waits: _Optional[_Iterable[str]] = ..., planned_bytes: _Optional[int] = ...) -> None: ...

class Key(_message.Message):
    __slots__ = ("number", "text", "shape", "dtype", "assign", "bounds", "initializer", "first_part", "updates")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TEXT_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    ASSIGN_FIELD_NUMBER: _ClassVar[int]
    BOUNDS_FIELD_NUMBER: _ClassVar[int]
    INITIALIZER_FIELD_NUMBER: _ClassVar[int]
    FIRST_PART_FIELD_NUMBER: _ClassVar[int]
    UPDATES_FIELD_NUMBER: _ClassVar[int]
    number: int
    text: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    dtype: DType
    assign: bool
    bounds: _containers.RepeatedScalarFieldContainer[int]
    initializer: Initializer
    first_part: int
    updates: int
    def __init__(self, number: _Optional[int] = ..., text: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., dtype: _Optional[_Union[DType, str]] = ..., assign: bool = ..., bounds: _Optional[_Iterable[int]] = ..., initializer: _Optional[_Union[Initializer, _Mapping]] = ..., first_part: _Optional[int] = ..., updates: _Optional[int] = ...) -> None: ...

class Initializer(_message.Message):
    __slots__ = ("distribution", "offset", "scale", "seed")
    DISTRIBUTION_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    distribution: str
    offset: float
    scale: float
    seed: int
    def __init__(self, distribution: _Optional[str] = ..., offset: _Optional[float] = ..., scale: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class Optimizer(_message.Message):
    __slots__ = ("name", "hyperparameters", "lr_mult", "wd_mult")
    class HyperparametersEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: Hyperparameter
        def __init__(self, key: _Optional[str] = ..., value: _Optional[_Union[Hyperparameter, _Mapping]] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    HYPERPARAMETERS_FIELD_NUMBER: _ClassVar[int]
    LR_MULT_FIELD_NUMBER: _ClassVar[int]
    WD_MULT_FIELD_NUMBER: _ClassVar[int]
    name: str
    hyperparameters: _containers.MessageMap[str, Hyperparameter]
    lr_mult: _containers.RepeatedCompositeFieldContainer[Multiplier]
    wd_mult: _containers.RepeatedCompositeFieldContainer[Multiplier]
    def __init__(self, name: _Optional[str] = ..., hyperparameters: _Optional[_Mapping[str, Hyperparameter]] = ..., lr_mult: _Optional[_Iterable[_Union[Multiplier, _Mapping]]] = ..., wd_mult: _Optional[_Iterable[_Union[Multiplier, _Mapping]]] = ...) -> None: ...

class Hyperparameter(_message.Message):
    __slots__ = ("number", "flag")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    FLAG_FIELD_NUMBER: _ClassVar[int]
    number: float
    flag: bool
    def __init__(self, number: _Optional[float] = ..., flag: bool = ...) -> None: ...

class Multiplier(_message.Message):
    __slots__ = ("key", "factor")
    KEY_FIELD_NUMBER: _ClassVar[int]
    FACTOR_FIELD_NUMBER: _ClassVar[int]
    key: Key
    factor: float
    def __init__(self, key: _Optional[_Union[Key, _Mapping]] = ..., factor: _Optional[float] = ...) -> None: ...

class JobState(_message.Message):
    __slots__ = ("members", "is_leader", "step", "version", "generation", "optimizer", "server_bytes")
    MEMBERS_FIELD_NUMBER: _ClassVar[int]
    IS_LEADER_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    SERVER_BYTES_FIELD_NUMBER: _ClassVar[int]
    members: _containers.RepeatedScalarFieldContainer[int]
    is_leader: bool
    step: int
    version: int
    generation: int
    optimizer: Optimizer
    server_bytes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, members: _Optional[_Iterable[int]] = ..., is_leader: bool = ..., step: _Optional[int] = ..., version: _Optional[int] = ..., generation: _Optional[int] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., server_bytes: _Optional[_Iterable[int]] = ...) -> None: ...

class LogEntry(_message.Message):
    __slots__ = ("position", "event", "rank", "worker", "transaction", "step", "writes")
    class Event(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        COMMITTED: _ClassVar[LogEntry.Event]
        ENTERED: _ClassVar[LogEntry.Event]
        LEFT: _ClassVar[LogEntry.Event]
    COMMITTED: LogEntry.Event
    ENTERED: LogEntry.Event
    LEFT: LogEntry.Event
    POSITION_FIELD_NUMBER: _ClassVar[int]
    EVENT_FIELD_NUMBER: _ClassVar[int]
    RANK_FIELD_NUMBER: _ClassVar[int]
    WORKER_FIELD_NUMBER: _ClassVar[int]
    TRANSACTION_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    WRITES_FIELD_NUMBER: _ClassVar[int]
    position: int
    event: LogEntry.Event
    rank: int
    worker: int
    transaction: int
    step: int
    writes: bool
    def __init__(self, position: _Optional[int] = ..., event: _Optional[_Union[LogEntry.Event, str]] = ..., rank: _Optional[int] = ..., worker: _Optional[int] = ..., transaction: _Optional[int] = ..., step: _Optional[int] = ..., writes: bool = ...) -> None: ...

class Norms(_message.Message):
    __slots__ = ("key", "sums", "shards", "generation")
    KEY_FIELD_NUMBER: _ClassVar[int]
    SUMS_FIELD_NUMBER: _ClassVar[int]
    SHARDS_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    key: Key
    sums: _containers.RepeatedScalarFieldContainer[float]
    shards: int
    generation: int
    def __init__(self, key: _Optional[_Union[Key, _Mapping]] = ..., sums: _Optional[_Iterable[float]] = ..., shards: _Optional[int] = ..., generation: _Optional[int] = ...) -> None: ...

class Error(_message.Message):
    __slots__ = ("code", "message")
    class Code(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
        __slots__ = ()
        INTERNAL: _ClassVar[Error.Code]
        INVALID_ARGUMENT: _ClassVar[Error.Code]
        WRONG_TYPE: _ClassVar[Error.Code]
        UNKNOWN_KEY: _ClassVar[Error.Code]
        DUPLICATE_KEY: _ClassVar[Error.Code]
        LIMIT: _ClassVar[Error.Code]
        PROTOCOL: _ClassVar[Error.Code]
        PEER_LOST: _ClassVar[Error.Code]
        SERVER_LOST: _ClassVar[Error.Code]
        CHECKPOINT: _ClassVar[Error.Code]
        ROLLED_BACK: _ClassVar[Error.Code]
    INTERNAL: Error.Code
    INVALID_ARGUMENT: Error.Code
    WRONG_TYPE: Error.Code
    UNKNOWN_KEY: Error.Code
    DUPLICATE_KEY: Error.Code
    LIMIT: Error.Code
    PROTOCOL: Error.Code
    PEER_LOST: Error.Code
    SERVER_LOST: Error.Code
    CHECKPOINT: Error.Code
    ROLLED_BACK: Error.Code
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: Error.Code
    message: str
    def __init__(self, code: _Optional[_Union[Error.Code, str]] = ..., message: _Optional[str] = ...) -> None: ...

class StatusRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class ServerStatus(_message.Message):
    __slots__ = ("uptime_seconds", "held_bytes", "max_bytes", "jobs")
    UPTIME_SECONDS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    MAX_BYTES_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    uptime_seconds: float
    held_bytes: int
    max_bytes: int
    jobs: _containers.RepeatedCompositeFieldContainer[JobStatus]
    def __init__(self, uptime_seconds: _Optional[float] = ..., held_bytes: _Optional[int] = ..., max_bytes: _Optional[int] = ..., jobs: _Optional[_Iterable[_Union[JobStatus, _Mapping]]] = ...) -> None: ...

class JobStatus(_message.Message):
    __slots__ = ("name", "asynchronous", "num_workers", "keys", "held_bytes", "step", "optimizer", "workers", "waits", "failure", "version")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ASYNCHRONOUS_FIELD_NUMBER: _ClassVar[int]
    NUM_WORKERS_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    HELD_BYTES_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    WAITS_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    name: str
    asynchronous: bool
    num_workers: int
    keys: int
    held_bytes: int
    step: int
    optimizer: str
    workers: _containers.RepeatedCompositeFieldContainer[WorkerStatus]
    waits: _containers.RepeatedScalarFieldContainer[str]
    failure: str
    version: int
    def __init__(self, name: _Optional[str] = ..., asynchronous: bool = ..., num_workers: _Optional[int] = ..., keys: _Optional[int] = ..., held_bytes: _Optional[int] = ..., step: _Optional[int] = ..., optimizer: _Optional[str] = ..., workers: _Optional[_Iterable[_Union[WorkerStatus, _Mapping]]] = ..., waits: _Optional[_Iterable[str]] = ..., failure: _Optional[str] = ..., version: _Optional[int] = ...) -> None: ...

class WorkerStatus(_message.Message):
    __slots__ = ("rank", "peer", "lane", "step", "bytes_in", "bytes_out", "bytes_in_flight")
    RANK_FIELD_NUMBER: _ClassVar[int]
    PEER_FIELD_NUMBER: _ClassVar[int]
    LANE_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    BYTES_IN_FIELD_NUMBER: _ClassVar[int]
    BYTES_OUT_FIELD_NUMBER: _ClassVar[int]
    BYTES_IN_FLIGHT_FIELD_NUMBER: _ClassVar[int]
    rank: int
    peer: str
    lane: str
    step: int
    bytes_in: int
    bytes_out: int
    bytes_in_flight: int
    def __init__(self, rank: _Optional[int] = ..., peer: _Optional[str] = ..., lane: _Optional[str] = ..., step: _Optional[int] = ..., bytes_in: _Optional[int] = ..., bytes_out: _Optional[int] = ..., bytes_in_flight: _Optional[int] = ...) -> None: ...

class Snapshot(_message.Message):
    __slots__ = ("settings", "run", "step", "version", "generation", "first_optimizer", "optimizer", "learning_rate", "keys", "workers")
    class Worker(_message.Message):
        __slots__ = ("rank", "worker", "digest", "changes")
        RANK_FIELD_NUMBER: _ClassVar[int]
        WORKER_FIELD_NUMBER: _ClassVar[int]
        DIGEST_FIELD_NUMBER: _ClassVar[int]
        CHANGES_FIELD_NUMBER: _ClassVar[int]
        rank: int
        worker: int
        digest: bytes
        changes: int
        def __init__(self, rank: _Optional[int] = ..., worker: _Optional[int] = ..., digest: _Optional[bytes] = ..., changes: _Optional[int] = ...) -> None: ...
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    STEP_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    GENERATION_FIELD_NUMBER: _ClassVar[int]
    FIRST_OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    OPTIMIZER_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    KEYS_FIELD_NUMBER: _ClassVar[int]
    WORKERS_FIELD_NUMBER: _ClassVar[int]
    settings: JoinRequest
    run: int
    step: int
    version: int
    generation: int
    first_optimizer: Optimizer
    optimizer: Optimizer
    learning_rate: float
    keys: _containers.RepeatedCompositeFieldContainer[Key]
    workers: _containers.RepeatedCompositeFieldContainer[Snapshot.Worker]
    def __init__(self, settings: _Optional[_Union[JoinRequest, _Mapping]] = ..., run: _Optional[int] = ..., step: _Optional[int] = ..., version: _Optional[int] = ..., generation: _Optional[int] = ..., first_optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., optimizer: _Optional[_Union[Optimizer, _Mapping]] = ..., learning_rate: _Optional[float] = ..., keys: _Optional[_Iterable[_Union[Key, _Mapping]]] = ..., workers: _Optional[_Iterable[_Union[Snapshot.Worker, _Mapping]]] = ...) -> None: ...
