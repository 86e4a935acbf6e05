import pytest
import torch

from cloud_agents.engine.replica import Replica
from cloud_agents.jobs import Recipe
from cloud_agents.transport.codecs import CODECS
from cloud_agents.transport.staging import to_host
from tests.support.samples import LLAMA, SFT, examples

CPU = torch.device("cpu")
BUDGETS = {"none": 0, "fp16": 3e-4, "int8": 0.02, "int4": 0.2}
# How far one value may move, as a share of the largest in its block.
STEPS = {"fp16": 2**-11, "int8": 0.51 / 127, "int4": 0.51 / 7}


def coded(name, values):
    (code,) = (each.numpy() for each in to_host([CODECS[name].encode(values)]))
    assert len(code) == CODECS[name].size(len(values))
    return code


def there_and_back(name, values):
    return CODECS[name].decode(torch.from_numpy(coded(name, values)), len(values))


@pytest.fixture(scope="module")
def gradient():
    replica = Replica.build(Recipe(architecture=LLAMA | {"vocab_size": 256}), None, CPU, 1, SFT)
    replica.weights.values.normal_(std=0.05)
    replica.compute(examples([40, 30]), 2, 0, train=True)
    return replica.gradients.values


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("scale", [1e-20, 1, 1e15])
def test_a_real_gradient_stays_within_the_error_budget(name, scale, gradient):
    error = (there_and_back(name, gradient * scale).double() / scale - gradient).norm()
    assert error <= (BUDGETS[name] + 1e-7) * gradient.norm()
    assert CODECS[name].error == BUDGETS[name]


@pytest.mark.parametrize("name", STEPS)
def test_an_outlier_costs_only_its_own_block(name):
    values = torch.randn(1024, generator=torch.Generator().manual_seed(0))
    values[0] = 1e6
    blocks = values.view(-1, CODECS[name].block)
    errors = (there_and_back(name, values).view_as(blocks) - blocks).abs().amax(1)
    assert (errors <= STEPS[name] * blocks.abs().amax(1)).all()


@pytest.mark.parametrize(("name", "bits"), [("fp16", 16.0625), ("int8", 8.0625), ("int4", 4.25)])
def test_a_code_has_the_size_that_its_name_promises(name, bits):
    assert 8 * coded(name, torch.ones(2**12)).nbytes == bits * 2**12


@pytest.mark.parametrize("name", CODECS)
@pytest.mark.parametrize("length", [1, 63, 257])
def test_any_length_comes_back_and_zeros_stay_zeros(name, length):
    assert torch.equal(there_and_back(name, torch.zeros(length)), torch.zeros(length))


@pytest.mark.parametrize("name", CODECS)
def test_a_code_depends_on_its_values_alone_and_leaves_them_unchanged(name, gradient):
    before, codes, threads = gradient.clone(), set(), torch.get_num_threads()
    for count in (2, 1, threads):
        torch.set_num_threads(count)
        codes.add(coded(name, gradient).tobytes())
    assert len(codes) == 1
    assert torch.equal(gradient, before)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no CUDA device")
@pytest.mark.parametrize("name", CODECS)
def test_a_gpu_codes_and_decodes_the_same_bits(name, gradient):
    codec, code = CODECS[name], coded(name, gradient)
    assert coded(name, gradient.cuda()).tobytes() == code.tobytes()
    on_gpu = codec.decode(torch.from_numpy(code).cuda(), len(gradient))
    assert torch.equal(on_gpu.cpu(), there_and_back(name, gradient))
