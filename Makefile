# Every target installs what it needs first. The machine needs only Python 3.11+, make and apt.

PYTHON ?= python3
WORKERS ?= 2
BIN := .venv/bin
UV ?= $(BIN)/uv
INSTALLED := .venv/.installed
PIP_INSTALL := $(BIN)/python -m pip install --quiet --disable-pip-version-check
OLD_E2B := .venv/e2b-2.25/.installed
# Each folder of tests/clients has an environment of the same name, since their pins conflict.
CLIENTS := .venv/clients
PYTHON_CLIENTS := $(patsubst tests/clients/%/requirements.in,%,$(wildcard tests/clients/*/requirements.in))
CLIENTS_INSTALLED := $(patsubst %,$(CLIENTS)/%/.installed,$(PYTHON_CLIENTS) javascript)
# Those that only `make e2e` runs.
FRAMEWORKS := tests/e2e/frameworks
PYTHON_FRAMEWORKS := $(patsubst $(FRAMEWORKS)/%/requirements.in,%,$(wildcard $(FRAMEWORKS)/*/requirements.in))
FRAMEWORKS_INSTALLED := $(patsubst %,$(CLIENTS)/%/.installed,$(PYTHON_FRAMEWORKS) mastra)
# uv reads none of pip's settings, so it is told pip's index, if there is one.
PIPS_INDEX := $(BIN)/python -m pip config list | sed -n "s/^.*\.index-url='\(.*\)'/--default-index=\1/p" | head -n 1
UV_INSTALL := $(UV) pip install --quiet --system-certs $$($(PIPS_INDEX)) --require-hashes
COMPILE := $(UV) pip compile --quiet --universal --generate-hashes --python-version 3.11 \
	--custom-compile-command "make requirements"
# Hundreds of processes start, and under PYTHONDONTWRITEBYTECODE each would compile the source again.
COMPILE_SOURCE := $(BIN)/python -m compileall -q libs services
PYTEST := $(BIN)/python -m pytest --numprocesses $(WORKERS) --dist loadgroup --no-loadscope-reorder
WHICH := $(BIN)/python -m sandfleet.devstack.which
NPM := PATH="$$(dirname "$$($(WHICH) node)"):$$PATH" npm --ignore-scripts --no-audit --no-fund --no-update-notifier --loglevel error
COMPOSE_CONFIG := SANDFLEET_SIGNING_KEYS=unused SANDFLEET_AGENT_IMAGE=unused "$$($(WHICH) docker-compose)"

.PHONY: help install console clients lint format test test-system demo bench chaos e2e pictures schemas requirements

help: ## List the targets
	@sed -n 's/^\([a-z0-9-]*\):.*## \(.*\)/\1|\2/p' Makefile | awk -F '|' '{printf "make %-13s %s\n", $$1, $$2}'

install: console ## Create .venv, with .venv/bin/sandfleet

console: $(INSTALLED) ## Bundle the console's web app again, if it has changed
	@$(BIN)/python web/bundle.py

clients: $(CLIENTS_INSTALLED) ## Install the SDKs and frameworks that test-system runs, into .venv/clients

lint: install ## Run every static check
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python web/bundle.py --check
	$(BIN)/python -m sandfleet.cli.codegen --check
	"$$($(WHICH) helm)" lint --strict --quiet deploy/chart
	"$$($(WHICH) helm)" lint --strict --quiet deploy/chart --values deploy/examples/production-values.yaml
	$(COMPOSE_CONFIG) --file docker-compose.yml config --quiet
	$(COMPOSE_CONFIG) --file docker-compose.yml --file deploy/compose-k3s.yml config --quiet

format: install ## Format the code and fix what ruff can
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .

test: install $(OLD_E2B) ## Run the quick tests; ARGS="-k name" goes to pytest, and WORKERS=0 runs one at a time
	@$(COMPILE_SOURCE)
	$(PYTEST) -m "not system" $(ARGS)

test-system: install clients $(OLD_E2B) ## Run the tests that boot whole systems, move large volumes or wait out timers
	@$(COMPILE_SOURCE)
	$(PYTEST) -m system $(ARGS)

demo: install ## Start a local stack, show the main job, and stop
	$(BIN)/sandfleet demo

bench: install ## Run the benchmarks
	@$(COMPILE_SOURCE)
	$(BIN)/python -m tests.bench $(ARGS)

chaos: install ## Run seeded faults under load, and check the guarantees; ARGS=--help lists the options
	@$(COMPILE_SOURCE)
	$(BIN)/python -m tests.chaos $(ARGS)

e2e: install $(FRAMEWORKS_INSTALLED) ## As root: build the images and test the chart on a real kubelet, in throwaway namespaces
	$(BIN)/python -m tests.e2e $(ARGS)

pictures: install ## Draw the chart of the figures, and the demo and the console for the README
	$(BIN)/python -m tests.bench.chart
	$(BIN)/python -m tests.pictures

schemas: install ## Write schemas/, the chart's rights and the generated reference pages
	$(BIN)/python -m sandfleet.cli.codegen

requirements: | $(BIN)/sandfleet ## Pin the dependencies again; ARGS=--upgrade moves them on
	$(COMPILE) $(ARGS) --extra dev --output-file requirements-dev.txt pyproject.toml
	$(COMPILE) --constraints requirements-dev.txt --no-annotate --extra postgres --output-file requirements.txt pyproject.toml
	echo 'e2b==2.25.*' | $(COMPILE) $(ARGS) --no-annotate --output-file tests/support/requirements-e2b-2.25.txt -
	printf '%s\n' hatchling py-rattler | $(COMPILE) --constraints requirements-dev.txt --no-annotate --output-file requirements-build.txt -
	printf '%s\n' aiohttp asyncinotify "backports.zstd; python_version < '3.14'" cryptography orjson | $(COMPILE) --constraints requirements-dev.txt --no-annotate --output-file deploy/requirements-agent.txt -
	printf '%s\n' cryptography dnspython h11 orjson | $(COMPILE) --constraints requirements-dev.txt --no-annotate --output-file deploy/requirements-firewall.txt -
	printf '%s\n' grpcio ipykernel jupyter-client protobuf | $(COMPILE) --constraints requirements-dev.txt --no-annotate --output-file deploy/requirements-agent-extras.txt -
	$(COMPILE) $(ARGS) --constraints requirements-dev.txt --no-annotate --output-file deploy/requirements-interpreter.txt deploy/requirements-interpreter.in
	for client in $(PYTHON_CLIENTS:%=tests/clients/%); do \
		$(COMPILE) $(ARGS) --no-annotate --output-file $$client/requirements.txt $$client/requirements.in || exit; \
	done
	for framework in $(PYTHON_FRAMEWORKS:%=$(FRAMEWORKS)/%); do \
		$(subst 3.11,3.12,$(COMPILE)) $(ARGS) --no-annotate --output-file $$framework/requirements.txt $$framework/requirements.in || exit; \
	done
	$(COMPILE) $(ARGS) --no-annotate --output-file $(FRAMEWORKS)/verifiers/in-sandbox.txt $(FRAMEWORKS)/verifiers/in-sandbox.in
	for folder in web tests/clients/javascript $(FRAMEWORKS)/mastra; do \
		$(NPM) $(if $(filter --upgrade,$(ARGS)),update,install) --prefix $$folder --package-lock-only --omit-lockfile-registry-resolved || exit; \
	done

$(INSTALLED): pyproject.toml requirements-dev.txt | $(BIN)/pip
	@echo "Installing Sandfleet and its dependencies into .venv"
	@sed -n '/^uv==/,/# via/p' requirements-dev.txt > .venv/requirements-uv.txt
	@$(PIP_INSTALL) --require-hashes --requirement .venv/requirements-uv.txt
	@$(UV_INSTALL) --python .venv --compile-bytecode --requirements requirements-dev.txt
	@$(PIP_INSTALL) --no-deps --no-build-isolation --editable .
	@touch $@

# In a folder of its own, since .venv holds the current SDK.
$(OLD_E2B): tests/support/requirements-e2b-2.25.txt | $(INSTALLED)
	@rm -rf $(@D)
	@$(PIP_INSTALL) --no-deps --no-warn-conflicts --require-hashes --target $(@D) --requirement $<
	@touch $@

# Nothing is byte-compiled here, because a test imports only a small part of each framework.
define INSTALL_WITH_PYTHON
@echo "Installing $* into $(@D)"
@rm -rf $(@D)
@$(1) -m venv --without-pip $(@D)
@$(UV_INSTALL) --python $(@D) --requirements $<
@touch $@
endef

define INSTALL_WITH_NPM
@echo "Installing $* into $(@D)"
@mkdir -p $(@D)
@cp $< $(<D)/package.json $(@D)
@$(NPM) ci --prefix $(@D)
@touch $@
endef

$(CLIENTS)/%/.installed: tests/clients/%/requirements.txt | $(INSTALLED)
	$(call INSTALL_WITH_PYTHON,$(BIN)/python)

$(CLIENTS)/%/.installed: $(FRAMEWORKS)/%/requirements.txt | $(INSTALLED)
	$(call INSTALL_WITH_PYTHON,"$$($(WHICH) python3.12)")

$(CLIENTS)/%/.installed: tests/clients/%/package-lock.json | $(INSTALLED)
	$(INSTALL_WITH_NPM)

$(CLIENTS)/%/.installed: $(FRAMEWORKS)/%/package-lock.json | $(INSTALLED)
	$(INSTALL_WITH_NPM)

# Pinning needs the tools in .venv, but must not first install the pins that it is about to replace.
$(BIN)/sandfleet:
	@$(MAKE) install

$(BIN)/pip:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' || { \
		echo "Sandfleet needs Python 3.11 or newer, and $(PYTHON) is not. Try: make PYTHON=python3.12" >&2; exit 1; }
	$(PYTHON) -m venv --without-pip .venv
	@$(BIN)/python -m ensurepip --default-pip >/dev/null 2>&1 || { $(PIP_FROM_APT); }

# Debian's Python comes without ensurepip. This unpacks Debian's own wheel of pip, with package lists of
# its own, so that it needs no root and changes nothing outside .venv.
define PIP_FROM_APT
set -e; \
echo "This Python has no ensurepip, so pip comes from the python3-pip-whl package"; \
mkdir -p .venv/apt/lists/partial; \
cd .venv/apt; \
printf '#clear APT::Update::%s;\n' Pre-Invoke Post-Invoke Post-Invoke-Success > apt.conf; \
for verb in update "download python3-pip-whl"; do \
	apt-get -qq -c apt.conf -o "Dir::State::Lists=$$PWD/lists" -o "Dir::Cache=$$PWD" $$verb; \
done; \
dpkg-deb --extract python3-pip-whl_*.deb .; \
wheel=$$(echo usr/share/python-wheels/pip-*.whl); \
../bin/python $$wheel/pip install --quiet --no-warn-script-location --no-index $$wheel; \
cd ..; \
rm -r apt
endef
