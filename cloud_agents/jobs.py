"""The documents that a coordinator and its agents exchange. Together they are the protocol."""

import hashlib
import re
from collections import Counter
from datetime import datetime
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field

PROTOCOL = 8
LEADER_ID = "leader"
RUN_ID = "run"
SHARDS_ID = "shards"
SHARD_FORMAT = 2  # It follows that of the checkpoint in the shards.
BEATS_PER_LEASE = 5
MAX_TEXT = 2000
DIED = "its process died"
MIXED_PROFILES = "agents differed in numeric profile"
QUANTISER = re.compile(r", bitsandbytes [^,]*")

JobType = Literal[
    "gradient_computation", "model_update", "evaluation", "generation", "reference", "teacher"
]
Status = Literal["pending", "running", "completed", "failed", "cancelled"]
AgentState = Literal["idle", "loading", "ready", "unfit", "paused", "left"]
TensorStoreKind = Literal["mapped", "gateway", "couchdb", "folder", "s3"]
Precision = Literal["fp32", "bf16", "fp16"]
Quantization = Literal["none", "nf4"]
Coding = Literal["none", "fp16", "int8", "int4"]

# These become parts of paths and addresses, so they can hold no separator and no "..".
Name = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_.-]*$", max_length=200)]
Hash = Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
Text = Annotated[str, Field(max_length=MAX_TEXT)]
Count = Annotated[int, Field(ge=0, lt=2**53)]
Amount = Annotated[float, Field(gt=-1e100, lt=1e100)]  # So that no sum overflows.
Duration = Annotated[float, Field(ge=0, lt=1e9)]
Layout = dict[str, tuple[int, ...]]

# A code has blocks of so many values, of so many bits each, which share a scale of two bytes.
CODE_BLOCKS = {"fp16": (256, 16), "int8": (256, 8), "int4": (64, 4)}


def as_name(text: str) -> str:
    """Return any login or name as a part of an id."""
    return re.sub(r"[^a-z0-9_-]+", "-", text.lower()).lstrip("-_")[:100] or "agent"


def code_size(codec: Coding, length: int) -> int:
    """Return the bytes of so many fp32 values in this code."""
    if codec == "none":
        return 4 * length
    block, width = CODE_BLOCKS[codec]
    return -(-length // block) * (2 + block * width // 8)


class Record(BaseModel):
    """Fields from a later release are kept, so that a rewritten document loses nothing."""

    model_config = ConfigDict(extra="allow", frozen=True, allow_inf_nan=False)

    def replace(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


class Document(Record):
    model_config = ConfigDict(validate_by_name=True)

    id: Name = Field(validation_alias="_id", serialization_alias="_id")
    rev: str | None = Field(default=None, validation_alias="_rev", serialization_alias="_rev")

    def as_json(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True, exclude=None if self.rev else {"rev"})


class Manifest(Record):
    """A manifest says where a flat array lies in the tensor store, and what it must hash to.

    A gradient that was written straight into the mapped store has no hash.
    """

    area: Name
    name: Name
    dtype: Literal["float32", "int32", "uint8"]
    length: Count
    hash: Hash | None
    codec: Coding = "none"

    @property
    def size(self) -> int:
        return self.length if self.dtype == "uint8" else code_size(self.codec, self.length)


class Profile(Record):
    """This is all that decides a gradient's last bits, apart from the job."""

    hardware: Text
    libraries: Text
    precision: Precision
    threads: Count
    devices: Count = 1
    parallel: Text | None = None

    def __str__(self) -> str:
        group = f"{self.devices} devices as {self.parallel}, " if self.parallel else ""
        return (
            f"{self.hardware}, {group}{self.precision}, {self.threads} thread(s), {self.libraries}"
        )

    def difference(self, other: Self) -> str | None:
        """Return why results of the two profiles together are not bit-exact, if they are not.

        Of a teacher and its student, only one may be quantised.
        """
        plain = [
            each.replace(libraries=QUANTISER.sub("", each.libraries)) for each in (self, other)
        ]
        is_alike = self == other or self == plain[1] or other == plain[0]
        return None if is_alike else f"{MIXED_PROFILES}: {self}; {other}"[:MAX_TEXT]


class Update(Record):
    """Adding `delta` to the version `base` gives the weights that have this `hash`."""

    base: Count
    delta: Manifest
    hash: Hash


class Sampling(Record):
    """This is how a job generates `count` answers to each prompt. A temperature of 0 is greedy.

    With `choices`, an answer is one of those sequences of tokens, and has its `confidence`.
    """

    count: Count
    temperature: float
    max_new_tokens: Count
    ends: list[Count]
    choices: list[list[Count]] = Field(default_factory=list)


class TopK(Record):
    """A job also gives the `k` likeliest of the first `vocabulary` tokens, for each that counts."""

    k: Count
    vocabulary: Count


class Params(Record):
    """A job is a pure function of these. A `model_update` has only the first three.

    `weights` is the last full state. With compression, updates lead from it to this version.
    `batch` has the rows of a whole request, and the job is `leaves` of them from `first_leaf`.
    """

    version: Count
    weights: Manifest
    update: Update | None = None
    step: Count = 0
    batch: Manifest | None = None
    batch_size: Count = 0
    first_leaf: Count = 0
    leaves: Count = 1
    tokens: Count = 0
    sampling: Sampling | None = None
    top: TopK | None = None

    @property
    def node(self) -> range:
        return range(self.first_leaf, self.first_leaf + self.leaves)

    @property
    def download_bytes(self) -> int:
        """Return what an agent downloads that has the version before."""
        return (self.update.delta if self.update else self.weights).size

    @property
    def weights_hash(self) -> str | None:
        return self.update.hash if self.update else self.weights.hash


class Outcome(Record):
    """This is what a computation found. Losses are sums, which are not yet divided.

    `inexact` says why another agent of the same profile may get other bits.
    A job of local steps also gives the loss and the gradient's norm of each.
    """

    loss: Amount
    extra_losses: dict[Name, Amount] = Field(default_factory=dict)
    tokens: Count
    profile: Profile
    used_dropout: bool = False
    inexact: Text | None = None
    step_losses: list[Amount] = Field(default_factory=list)
    step_norms: list[Amount] = Field(default_factory=list)

    def __add__(self, other: Self) -> Self:
        extra = Counter(self.extra_losses)
        extra.update(other.extra_losses)
        return self.replace(
            loss=self.loss + other.loss,
            extra_losses=dict(extra),
            tokens=self.tokens + other.tokens,
            used_dropout=self.used_dropout or other.used_dropout,
            inexact=self.inexact or other.inexact or self.profile.difference(other.profile),
        )


class Seconds(Record):
    """A job's time went here, by its agent's clock. Its transfers overlap another job's work."""

    fetch: Duration = 0
    compute: Duration = 0
    send: Duration = 0


class Result(Record):
    """`output` has the answers of a generation job, or a reference's or a teacher's values."""

    gradient_id: Name | None = None
    error: Text | None = None
    diverged: bool = False
    outcome: Outcome | None = None
    gradient: Manifest | None = None
    output: Manifest | None = None
    weights_hash: Hash | None = None
    bytes_down: Count = 0
    seconds: Seconds = Seconds()


class Job(Document):
    """This is one attempt at a node of a request. Attempts at the same node share a `key`.

    An agent takes the jobs that it is offered in the order of their `sequence`.
    """

    job_type: JobType
    status: Status = "pending"
    key: Name
    attempt: Count = 1
    sequence: Count = 0
    offered_to: Name | None = None
    agent: Name | None = None
    params: Params
    result: Result | None = None
    created_at: Text | None = None
    started_at: Text | None = None
    finished_at: Text | None = None

    def taken_by(self, agent: str, date: str) -> Self:
        return self.replace(status="running", agent=agent, started_at=date)

    @property
    def gradient_id(self) -> str:
        """Return the gradient's id, which begins with its agent's, as all that it creates must."""
        return f"{self.agent}.{self.id}"


class Memory(Record):
    """These are one device's bytes in use."""

    current: Count
    peak: Count


class Download(Record):
    what: Text
    size: Count
    done: Count = 0


class Shard(Record):
    """Layer 0 is the embeddings, and the last one is the head. The hash is of all its bytes."""

    first_layer: Count
    last_layer: Count
    size: Annotated[Count, Field(gt=0)]
    sha256: Hash


class ShardSet(Record):
    """This is one checkpoint's manifest. `run` is a hash of the run's name, settings and data."""

    format: int = SHARD_FORMAT
    run: Hash
    run_name: Text
    version: Count
    shards: Annotated[list[Shard], Field(min_length=1)]

    @property
    def id(self) -> str:
        return hashlib.sha256(self.model_dump_json().encode()).hexdigest()


class Holding(Record):
    """This is what a holder announces. `sent` answers requests, with None for a bad shard.

    While it is `checking` its files after a start, it may have more than `held` says.
    """

    capacity: Count
    checking: bool = False
    used: Count = 0
    load: Count = 0
    moved: Count = 0
    sets: list[ShardSet] = Field(default_factory=list)
    held: list[Hash] = Field(default_factory=list)
    sent: dict[Name, Manifest | None] = Field(default_factory=dict)


class ShardRequest(Record):
    id: Name
    agent: Name
    sha256: Hash
    area: Name


class ShardOrders(Document):
    """Orders say all that is wanted of the holders, who compare it with what they have."""

    replicas: Count
    sets: list[ShardSet] = Field(default_factory=list)
    wanted: dict[Name, list[Hash]] = Field(default_factory=dict)
    sources: dict[Hash, Manifest] = Field(default_factory=dict)
    drop: list[Hash] = Field(default_factory=list)
    finished: list[Hash] = Field(default_factory=list)
    request: ShardRequest | None = None


class Pause(Record):
    """This is why an agent's owner has the machine back. `until` is in seconds since 1970."""

    why: Literal["owner", "hours", "busy"]
    until: Annotated[float, Field(gt=1e6, lt=1e11)] | None = None

    def __str__(self) -> str:
        if self.until is None:
            return "paused until its device is idle" if self.why == "busy" else "paused"
        end = datetime.fromtimestamp(self.until)
        day = "" if end.date() == datetime.now().date() else f"{end:%Y-%m-%d} "
        return f"paused until {day}{end:%H:%M}"


class Heartbeat(Document):
    """This is an agent's sign of life. Its id is the agent's, and begins with the agent's login.

    One that has `left` with a `pause` comes back under a new id. `wants_base` is the hash of a
    base that it can get only through the pool.
    """

    protocol: int = PROTOCOL
    name: Text
    machine: Text
    device: Text
    is_group: bool = False
    launcher: Name | None = None
    state: AgentState = "idle"
    serves: Name | None = None
    reason: Text | None = None
    pause: Pause | None = None
    wants_base: Hash | None = None
    memory: list[Memory] = Field(default_factory=list)
    download: Download | None = None
    advice: Text | None = None
    holding: Holding | None = None
    has_jobs: bool = False
    progress: Count = 0
    beat: Count = 0
    updated_at: Text | None = None


class Leader(Document):
    """The leader holds the pool. `database` is the term's, and is set once it is ready for agents.

    `gateway_url` is only ever shown, to the owner of an agent that has another address.
    """

    protocol: int = PROTOCOL
    term: Count
    holder: Name
    run_id: Name
    run_name: str
    machine: str
    lease_seconds: float
    tensor_store: TensorStoreKind
    gateway_url: Text | None = None
    database: Name | None = None
    released: bool = False
    beat: Count = 0
    updated_at: str | None = None


class Base(Record):
    """Pretrained weights, known by the hash of their files, and where the Hub has them."""

    sha256: Hash
    hub_id: str | None = None
    commit: Name | None = None


class Recipe(Record):
    """A recipe builds the model. Without a `base`, the published weights are all of it.

    `base_vocabulary` is the size that the base's files have, if tokens have been added to it.
    The modules in `left_out` are not trained, adapted or quantised. `quantised` names the weights
    that are held in NF4.
    """

    architecture: dict[str, Any]
    base: Base | None = None
    base_vocabulary: Count = 0
    left_out: list[str] = Field(default_factory=list)
    remote_code: bool = False
    lora: dict[str, Any] | None = None
    quantization: Quantization = "none"
    quantised: list[str] = Field(default_factory=list)
    router_aux_loss_coef: float = 0.0
    mtp_heads: Count = 0
    mtp_loss_weight: float = 0.0
    precision: Precision | Literal["auto"] = "auto"
    gradient_checkpointing: bool = False
    seed: Count = 0

    @property
    def text_architecture(self) -> dict[str, Any]:
        return self.architecture.get("text_config") or self.architecture

    @property
    def vocabulary(self) -> int:
        return int(self.text_architecture["vocab_size"])


class Inner(Record):
    """This is the optimizer that a job of local steps starts afresh, and its learning rates."""

    optimizer: Literal["adamw", "muon", "sgd"]
    beta1: float
    beta2: float
    epsilon: float
    weight_decay: float
    max_grad_norm: float
    rate_factor: float
    warmup_steps: Count
    schedule: dict[str, Any]


class Pass(Record):
    """A pass's `examples` are `rows` of a `length`, which begin with `shared` tokens."""

    kind: JobType
    examples: Count
    rows: Count
    length: Count
    shared: Count = 0
    sampling: Sampling | None = None

    def without_gradient(self) -> Self:
        return self if self.sampling else self.replace(kind="evaluation")


class Workload(Record):
    """A workload is the largest pass of each kind, a step's leaves, and the levels of their sum.

    With a `teacher_pass`, agents hold the teacher too.
    """

    passes: list[Pass] = Field(default_factory=list)
    teacher_pass: Pass | None = None
    leaves: Count = 1
    levels: Count = 0


class Run(Document):
    """This is what an agent needs before a term's first job.

    `layout` orders the trained tensors, and `options` are those of the objective's loss.
    `teacher` describes a second model, to hold beside this one.
    """

    protocol: int = 1
    recipe: Recipe
    layout: Layout
    objective: Name = "sft"
    options: dict[str, float] = Field(default_factory=dict)
    generates: bool = False
    frozen_weights: Count = 0
    quantised_weights: Count = 0
    base_bytes: Count = 0
    workload: Workload = Workload()
    codec: Coding = "none"
    inner: Inner | None = None
    teacher: "Run | None" = None


class BaseFiles(Document):
    """These are a base model's files, for agents that have no other way to get them."""

    files: dict[str, Manifest]

    @staticmethod
    def id_for(sha256: str) -> str:
        return f"base_{sha256[:16]}"
