# A thin front for the CMake presets. Each target first installs what it needs and this machine lacks.

BUILD := build/default
KILN := $(BUILD)/bin/kiln
VENV ?= .venv
FRAMEWORKS ?= .venv-frameworks
PREFIX ?= /usr/local
PYTHON := PYTHONPATH=$(abspath $(BUILD)/python) $(abspath $(VENV))/bin/python
CONFIGURE := cmake --preset default --log-level=NOTICE -DKILN_WERROR=$(if $(CI),ON,OFF)

.NOTPARALLEL:
.PHONY: build demo install test test-random test-sanitize test-threads test-arm test-gpu-sanitize fuzz test-frameworks test-packages test-integrations lint format bench clean help configure-all build-all

build: ## Build the library and the kiln command, in build/default
	@scripts/install-packages.sh build
	@$(CONFIGURE) -DKILN_PYTHON=OFF -DKILN_TESTS=OFF >/dev/null
	@cmake --build $(BUILD)

demo: build ## Compile the shipped model in FP32, FP16 and INT8; check and time each
	@scripts/demo.sh $(KILN) build/demo

install: build ## Install the command, the library and its CMake package under PREFIX
	cmake --install $(BUILD) --prefix $(PREFIX)

test: build-all ## Run every test that this machine can
	XDG_CACHE_HOME=$(abspath $(BUILD)/cache) $(PYTHON) -m pytest -n auto
	XDG_CACHE_HOME=$(abspath $(BUILD)/cache) $(BUILD)/bin/kiln_tests --gtest_brief=1

# Each framework has an environment of its own, since they want different NumPys.
EXPORTERS := tensorflow mxnet paddle paddle2
framework_python = $(abspath $(FRAMEWORKS))/$(1)/bin/python
in_framework = PYTHONPATH=$(abspath $(BUILD)/python) $(call framework_python,$(1)) -m pytest --noconftest tests/frameworks/$(2)
test-frameworks: build-all $(patsubst %,$(FRAMEWORKS)/%/.installed,$(EXPORTERS) triton) ## Compare with the frameworks themselves; serve with Triton (several GB)
	$(foreach name,$(EXPORTERS),KILN_$(shell echo $(name) | tr a-z A-Z)_PYTHON=$(call framework_python,$(name))) \
	  $(PYTHON) -m pytest tests/frameworks --ignore tests/frameworks/test_with_triton.py
	PYTHONPATH=$(abspath $(BUILD)/python) $(call framework_python,triton) -m pytest tests/frameworks/test_with_triton.py
	$(call in_framework,tensorflow,test_tensorflow_convert.py)
	$(call in_framework,mxnet,test_mxnet_fallback.py)
	$(call in_framework,paddle2,test_paddle_fallback.py)
	KILN_PADDLE2_PYTHON=$(call framework_python,paddle2) $(call in_framework,paddle,test_paddle_fallback.py)

test-random: build-all ## Compare many random graphs with the reference; SEEDS=FIRST:COUNT chooses them
	KILN_RANDOM_GRAPHS=$(or $(SEEDS),1000:2000) $(BUILD)/bin/kiln_tests --gtest_filter='*RandomGraphs*'

test-sanitize: ## Run the C++ tests under AddressSanitizer and UndefinedBehaviorSanitizer
	@scripts/install-packages.sh build test sanitize
	@cmake --preset sanitize --log-level=NOTICE >/dev/null
	@cmake --build build/sanitize --target kiln_tests
	XDG_CACHE_HOME=$(abspath build/sanitize/cache) build/sanitize/bin/kiln_tests --gtest_brief=1

test-threads: ## Run eight threads, refits and live calibration on one engine under ThreadSanitizer
	@scripts/install-packages.sh build test sanitize
	@cmake --preset threads --log-level=NOTICE >/dev/null
	@cmake --build build/threads --target kiln_threads_test
	build/threads/bin/kiln_threads_test --gtest_filter='*/0' --gtest_repeat=5 --gtest_brief=1

test-arm: build ## Cross-compile for aarch64; run the C++ tests, and engines that were saved here, under qemu-user
	@scripts/install-packages.sh arm
	@scripts/fetch-arm-libraries.sh build/arm/libraries
	@cmake --preset arm --log-level=WARNING --no-warn-unused-cli -DKILN_WERROR=$(if $(CI),ON,OFF) >/dev/null
	@cmake --build build/arm
	scripts/test-arm.sh build/arm $(KILN)

fuzz: build-all ## Fuzz the parsers; TARGETS="onnx engine" and DURATION=600 (seconds each) narrow it
	@scripts/install-packages.sh sanitize
	@cmake --preset sanitize --log-level=NOTICE >/dev/null
	@cmake --build build/sanitize --target kiln_fuzz
	$(PYTHON) tests/fuzz/run.py --seconds $(or $(DURATION),600) $(TARGETS)

test-gpu-sanitize: build-all ## Run the GPU kernels' tests under compute-sanitizer's memcheck and racecheck
	scripts/sanitize-gpu.sh $(BUILD)/bin/kiln_tests

test-packages: $(VENV)/.test ## Install the wheel, the sdist and the rest in clean environments, and use them
	@scripts/install-packages.sh build
	scripts/test-packages.sh $(abspath $(VENV))/bin/python

test-integrations: build-all $(VENV)/.integrations ## Test with PyTorch, Ray, Chromium and libraries that use ONNX Runtime (several GB)
	@scripts/install-packages.sh integrations
	$(PYTHON) -m pytest -m integration

lint: configure-all ## Run the linters; ONLY="src/cli tests/cli" narrows them
	@scripts/install-packages.sh lint
	@$(PYTHON) scripts/lint.py --build $(BUILD) $(ONLY)

format: $(VENV)/.test ## Format the C++ and Python sources
	@scripts/install-packages.sh lint
	git ls-files -z '*.cpp' '*.hpp' '*.cuh' '*.c' '*.h' | xargs -0 clang-format-19 -i
	$(VENV)/bin/ruff format

bench: build-all $(VENV)/.bench ## Measure accuracy and speed beside other runtimes (downloads several GB)
	$(PYTHON) bench/accuracy.py
	$(PYTHON) bench/cpu.py
	@if [ -e /dev/nvidiactl ]; then $(PYTHON) bench/gpu.py --peer compile && $(PYTHON) bench/gpu_builder.py; \
	else echo "No GPU: bench/gpu.py is left out."; fi

clean: ## Remove what was built
	rm -rf build dist

help: ## List these targets
	@awk -F ':.*## ' 'NF == 2 && /^[a-z]/ { printf "%-20s %s\n", $$1, $$2 }' Makefile

configure-all: $(VENV)/.test
	@scripts/install-packages.sh build test
	@$(CONFIGURE) -DPython_EXECUTABLE=$(abspath $(VENV))/bin/python >/dev/null

build-all: configure-all
	@cmake --build $(BUILD)

# A stamp for each file in requirements/.
$(VENV)/.%: requirements/%.txt
	@scripts/install-packages.sh test
	@echo "Installing $< into $(VENV)"
	@test -x $(VENV)/bin/pip || python3 -m venv $(VENV)
	@$(VENV)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@

$(FRAMEWORKS)/%/.installed: requirements/frameworks/%.txt $(VENV)/.test
	@echo "Installing $< into $(@D)"
	@$(VENV)/bin/python -m venv $(@D)
	@$(@D)/bin/python -m pip install --quiet --disable-pip-version-check -r $<
	@touch $@
