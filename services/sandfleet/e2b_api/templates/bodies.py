"""The bodies of E2B's template calls. The verbs' own requests check the values."""

from pydantic import Field

from sandfleet.e2b_api.bodies import Body
from sandfleet.e2b_api.errors import unsupported
from sandfleet.kube import Json
from sandfleet.messages.templates import DEFAULT_CPU_COUNT, DEFAULT_MEMORY_MB

_ONE_SIZE = "a build has one size, so build another tag for each size"


class NewBuild(Body):
    name: str = ""
    alias: str = ""
    """The older SDKs' word for the name."""
    tags: list[str] = Field(default_factory=list)
    cpu_count: int = DEFAULT_CPU_COUNT
    memory_mb: int = Field(default=DEFAULT_MEMORY_MB, alias="memoryMB")
    max_cpu_count: int | None = None
    max_memory_mb: int | None = Field(default=None, alias="maxMemoryMB")
    min_free_disk_mb: int = Field(default=0, ge=0)

    def refuse_what_we_lack(self, prefix: str) -> None:
        super().refuse_what_we_lack(prefix)
        if self.max_cpu_count not in (None, self.cpu_count):
            raise unsupported("a maxCpuCount other than cpuCount", _ONE_SIZE)
        if self.max_memory_mb not in (None, self.memory_mb):
            raise unsupported("a maxMemoryMB other than memoryMB", _ONE_SIZE)


class Step(Body):
    type: str
    args: list[str] = Field(default_factory=list)
    force: bool = False
    files_hash: str | None = None
    # These three have steered the SDK's own upload.
    force_upload: bool = Field(default=False, exclude=True)
    resolve_symlinks: bool = Field(default=False, exclude=True)
    gzip: bool = Field(default=True, exclude=True)


class Recipe(Body):
    from_image: str = ""
    from_template: str = ""
    from_image_registry: dict[str, str] | None = Field(default=None, repr=False)
    steps: list[Step] = Field(default_factory=list)
    start_cmd: str | None = None
    ready_cmd: str | None = None
    force: bool = False

    def request_fields(self) -> Json:
        """As the verb that starts a build names them."""
        registry = self.from_image_registry
        return {
            "fromImage": self.from_image or None,
            # That type is refused, with a better reason than its unknown fields would get.
            "registry": {"type": "aws"} if registry and registry.get("type") == "aws" else registry,
            "steps": [step.model_dump(include=set(Step.model_fields)) for step in self.steps],
            "startCommand": self.start_cmd,
            "readyCommand": self.ready_cmd,
            "force": self.force,
        }


class NewTags(Body):
    target: str
    tags: list[str]


class RemovedTags(Body):
    name: str
    tags: list[str]


class Visibility(Body):
    public: bool = False

    def refuse_what_we_lack(self, prefix: str) -> None:
        super().refuse_what_we_lack(prefix)
        if self.public:
            raise unsupported(
                "public templates", "a template is its owner's alone, and a pool serves everybody"
            )
