import pytest
import torch

from mlsys_kit import controlflow as cf
from mlsys_kit.workloads import loops
from tests.controlflow.support import assert_same


@pytest.mark.parametrize("name", loops.WORKLOADS)
def test_graph_matches_plain_python(compile, name):
    work = loops.workload(name, width=6, length=8, device=torch.empty(0).device)
    assert_same(compile(work.function), work.function, work.arguments, work.parameters, rtol=1e-3, atol=1e-3)


def test_lstm_matches_torchs_packed_lstm():
    work = loops.workload("lstm", width=6, length=8)
    lstm = torch.nn.LSTM(6, 6)
    lstm.load_state_dict({f"{name}_l0": weight for name, weight in work.function.cell.state_dict().items()})
    packed = torch.nn.utils.rnn.pack_padded_sequence(*work.arguments, enforce_sorted=False)
    torch.testing.assert_close(cf.function(work.function)(*work.arguments), lstm(packed)[1][0][0])


def test_decoder_stops_each_sequence_at_its_end_token():
    torch.manual_seed(3)
    decoder, states = loops.GreedyDecoder(4, 8, 12), 3 * torch.randn(16, 8)
    _, tokens = cf.function(decoder)(states)
    for h, column in zip(states, tokens.T.tolist(), strict=True):
        expected = [decoder.START]
        while len(expected) <= 12 and expected[-1] != decoder.END:
            h = decoder.cell(decoder.embedding.weight[expected[-1]], h)
            expected.append(int(decoder.head(h).argmax()))
        assert column == (expected[1:] + [decoder.END] * 12)[:12]
    assert len({column.count(decoder.END) for column in tokens.T.tolist()}) > 1


def test_conjugate_gradient_solves():
    a, b = loops.workload("conjugate gradient", width=6, length=20).arguments
    assert_same(cf.function(loops.conjugate_gradient), torch.linalg.solve, [a, b], rtol=1e-3, atol=1e-4)


def test_ode_matches_the_matrix_exponential():
    a = torch.tensor([[-0.1, 2.0], [-2.0, -0.1]], dtype=torch.float64, requires_grad=True)
    y = torch.tensor([1.0, 0.0], dtype=torch.float64)
    solve = cf.function(lambda y: loops.adaptive_ode(lambda y: a @ y, y, 3.0, 1e-7))
    assert_same(solve, lambda y: torch.matrix_exp(3 * a) @ y, [y], [a], rtol=1e-4, atol=1e-4)


def test_experts_match_a_dense_mixture():
    work = loops.workload("experts", width=6, length=20)
    model = work.function

    def dense(groups):
        weight, choice = model.gate(groups.mean(1)).softmax(-1).max(-1)
        outputs = torch.stack([expert(groups) for expert in model.experts])
        return groups + weight[:, None, None] * outputs[choice, torch.arange(len(groups))]

    assert_same(cf.function(model), dense, work.arguments, work.parameters)
