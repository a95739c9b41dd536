import pytest

from longstride.tools.compile import hlo, target
from support.commands import call

MESH = {"data": 2, "fsdp": 2, "tensor": 2}
PROGRAM = """HloModule step

%fused (p: f32[8]) -> f32[8] {
  %huge = f32[1000,1000]{1,0} broadcast(%p), dimensions={}
}

%below (p: s32[]) -> pred[] {
  %bound = s32[] constant(3)
}

%condition (p: (s32[], f32[8])) -> pred[] {
  ROOT %more = pred[] fusion(%i), kind=kLoop, calls=%below
}

%layer (p: (s32[], f32[8])) -> (s32[], f32[8]) {
  %g = ((bf16[4,8], bf16[2]), (bf16[8,8]{1,0}, bf16[4]{0})) all-gather-start(%a, %b), replica_groups={{0,2},{1,3}}
  %d = (bf16[8,8]{1,0}, bf16[4]{0}) all-gather-done(%g)
  %s = f32[4,8]{1,0} reduce-scatter(%c), replica_groups=[4,2]<=[8], dimensions={0}, to_apply=%fused
}

%microbatch (p: (s32[], f32[8])) -> (s32[], f32[8]) {
  %w = (s32[], f32[8]{0}) while(%t), condition=%condition, body=%layer, backend_config={"known_trip_count":{"n":"10"}}
}

ENTRY %main (p: f32[8]) -> f32[8] {
  %f = f32[8]{0} fusion(%p), kind=kLoop, calls=%fused
  %w = (s32[], f32[8]{0}) while(%t), condition=%condition, body=%microbatch
  %r = f32[25]{0} all-reduce-start(%x), replica_groups=[2,4]<=[4,2]T(1,0), to_apply=%fused
  %m = s32[2]{0} all-reduce(%y), replica_groups=mesh['axis_0'=2,'axis_1'=4] {'axis_0'}, to_apply=%fused
}
"""


def test_collectives_are_counted_through_loops_and_placed_on_the_mesh():
    found = hlo.collectives(PROGRAM, MESH)
    assert found == [
        hlo.Collective("reduce-scatter", "f32", ("tensor",), devices=2, calls=30, bytes=30 * 256, largest=256),
        hlo.Collective("all-gather", "bf16", ("fsdp",), devices=2, calls=30, bytes=30 * 136, largest=128),
        hlo.Collective("all-reduce", "f32", ("data", "fsdp"), devices=4, calls=1, bytes=100, largest=100),
        hlo.Collective("all-reduce", "s32", ("data",), devices=2, calls=1, bytes=8, largest=8),
    ]
    assert [each.bytes_sent for each in found] == [30 * 128, 30 * 68, 150, 8]


def test_arrays_inside_fusions_take_no_memory():
    assert [str(array) for array in hlo.arrays_in_memory(PROGRAM)[:2]] == ["f32[4,8]", "bf16[8,8]"]


@pytest.mark.parametrize(
    ("override", "message"),
    [("cluster.gpu=V100", "is not one of A100"), ("cluster.hosts=1M", "at most 131,072"), ("run.seed=1", "[compile]")],
)
def test_the_command_refuses_what_it_cannot_compile(monkeypatch, override, message):
    monkeypatch.setattr(target.metadata, "entry_points", lambda group: [])
    assert message in call("compile", "8b", override).expect(2).err
