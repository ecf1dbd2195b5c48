"""The numbers in `proto/kvstore.proto` that both ends must agree on."""

MAX_HEADER_BYTES = 4 << 20
MAX_OPTIMIZER_BYTES = MAX_HEADER_BYTES // 2  # it may share a header with a batch of keys
MAX_PAYLOAD_BYTES = 1 << 30
MAX_MESSAGE_BYTES = 1 << 20  # from one worker to another
MAX_GRPC_MESSAGE_BYTES = 8 << 20
MAX_JOB_NAME_BYTES = 256
MAX_WORKERS = 65_536
MAX_DIMENSIONS = 64
SESSION_BYTES = 32

# A frozen or cut-off peer is found within their sum, which must stay under 10 s.
PING_SECONDS = 1
PING_TIMEOUT_SECONDS = 4
RESUME_SECONDS = 2

REQUEST_COST = 1024
# Parts this large on average go between their own memory and a socket; smaller ones are packed.
DIRECT_PART_BYTES = 32 << 10


def in_flight_limit(parts: int, nbytes: int) -> int:
    """The most that one worker's unacknowledged requests to one server may cost."""
    return (64 << 20) + 2 * REQUEST_COST * parts + 3 * nbytes


GRPC_OPTIONS = (
    ("grpc.keepalive_time_ms", 1000 * PING_SECONDS),
    ("grpc.keepalive_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.ping_timeout_ms", 1000 * PING_TIMEOUT_SECONDS),
    ("grpc.http2.max_pings_without_data", 0),  # 0 is no limit: a long wait sends no data
    ("grpc.max_receive_message_length", MAX_GRPC_MESSAGE_BYTES),
)
