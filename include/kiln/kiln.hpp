// The whole public API.
#pragma once

#include "kiln/config.hpp"
#include "kiln/custom_op.hpp"
#include "kiln/device.hpp"
#include "kiln/engine.hpp"
#include "kiln/error.hpp"
#include "kiln/export.hpp"
#include "kiln/info.hpp"
#include "kiln/inspection.hpp"
#include "kiln/log.hpp"
#include "kiln/repository.hpp"
#include "kiln/state.hpp"
#include "kiln/survey.hpp"
#include "kiln/tensor.hpp"
