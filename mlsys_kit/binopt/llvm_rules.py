"""What each PTX instruction means, as LLVM IR. Steps are separated by semicolons; the last is the result.

In a rule, {a} to {d} are the source operands and {0}, {1}, ... the results of earlier steps. {t} is the
instruction's type, {n} its width, {i} and {w} the integers of that width and of twice that. {s} is `s` or `u`
by its sign, and {f} the suffix of an intrinsic.

No rule leaves LLVM a choice, since it might choose differently in two variants: PTX defines shifts past the
width and the minimum of two zeros, and LLVM does not.
"""

_WIDEN = "{ext} {t} {a} to {w}; {ext} {t} {b} to {w}; mul {w} {0}, {1}"
_HIGH = _WIDEN + "; lshr {w} {2}, {n}; trunc {w} {3} to {t}"
# The amount is a u32, and one past the width counts as the width.
_SHIFT = "zext i32 {b} to i128; trunc i128 {0} to {t}; icmp ult i32 {b}, {n}; "
_FUNNEL = "zext i32 {b} to i64; shl i64 {0}, 32; zext i32 {a} to i64; or i64 {1}, {2}; zext i32 {c} to i64; "
_CLAMP, _WRAP = "call i64 @llvm.umin.i64(i64 {4}, i64 32); ", "and i64 {4}, 31; "
_LEFT = "shl i64 {3}, {5}; lshr i64 {6}, 32; trunc i64 {7} to i32"
_RIGHT = "lshr i64 {3}, {5}; trunc i64 {6} to i32"
_ORDERS = ("lt", "le", "gt", "ge")

ANY = {
    "mov": "bitcast {t} {a} to {t}",
    "selp": "select i1 {c}, {t} {a}, {t} {b}",
}
INTEGER = {
    **{name: name + " {t} {a}, {b}" for name in ("add", "sub", "and", "or", "xor")},
    **{name: "call {t} @llvm.{s}" + name + ".{t}({t} {a}, {t} {b})" for name in ("min", "max")},
    **{f"setp.{order}": "icmp {s}" + order + " {t} {a}, {b}" for order in _ORDERS},
    **{f"setp.{test}": "icmp " + test + " {t} {a}, {b}" for test in ("eq", "ne")},
    "cvta": ANY["mov"],  # the host has one address space
    "neg": "sub {t} 0, {a}",
    "not": "xor {t} {a}, -1",
    "abs": "call {t} @llvm.abs.{t}({t} {a}, i1 false)",
    "mul.lo": "mul {t} {a}, {b}",
    "mul.wide": _WIDEN,
    "mul.hi": _HIGH,
    "mad.lo": "mul {t} {a}, {b}; add {t} {0}, {c}",
    # `.exact` is ours: the result is known not to overflow, so `x[i + 1]` can reuse the address of `x[i]`.
    "add.exact": "add nsw {t} {a}, {b}",
    "sub.exact": "sub nsw {t} {a}, {b}",
    "mul.lo.exact": "mul nsw {t} {a}, {b}",
    "mad.lo.exact": "mul nsw {t} {a}, {b}; add nsw {t} {0}, {c}",
    "mad.wide": _WIDEN + "; add {w} {2}, {c}",
    "mad.hi": _HIGH + "; add {t} {4}, {c}",
    "mul24.lo": "trunc {t} {a} to i24; trunc {t} {b} to i24; {ext} i24 {0} to {t}; {ext} i24 {1} to {t}; "
    "mul {t} {2}, {3}",
    "div": "call {t} @ptx.{s}div.{t}({t} {a}, {t} {b})",
    "rem": "call {t} @ptx.{s}div.{t}({t} {a}, {t} {b}); mul {t} {0}, {b}; sub {t} {a}, {1}",
    "sad": "call {t} @llvm.{s}max.{t}({t} {a}, {t} {b}); call {t} @llvm.{s}min.{t}({t} {a}, {t} {b}); "
    "sub {t} {0}, {1}; add {t} {2}, {c}",
    "shl": _SHIFT + "shl {t} {a}, {1}; select i1 {2}, {t} {3}, {t} 0",
    "shr.u": _SHIFT + "lshr {t} {a}, {1}; select i1 {2}, {t} {3}, {t} 0",
    "shr.s": _SHIFT + "sub {t} {n}, 1; select i1 {2}, {t} {1}, {t} {3}; ashr {t} {a}, {4}",
    "shf.l.clamp": _FUNNEL + _CLAMP + _LEFT,
    "shf.l.wrap": _FUNNEL + _WRAP + _LEFT,
    "shf.r.clamp": _FUNNEL + _CLAMP + _RIGHT,
    "shf.r.wrap": _FUNNEL + _WRAP + _RIGHT,
    "popc": "call {t} @llvm.ctpop.{t}({t} {a}); zext {t} {0} to i128; trunc i128 {1} to i32",
    "clz": "call {t} @llvm.ctlz.{t}({t} {a}, i1 false); zext {t} {0} to i128; trunc i128 {1} to i32",
    "bfind.shiftamt.u": "call {t} @llvm.ctlz.{t}({t} {a}, i1 false); zext {t} {0} to i128; "
    "trunc i128 {1} to i32; icmp eq {t} {a}, 0; select i1 {3}, i32 -1, i32 {2}",
    "brev": "call {t} @llvm.bitreverse.{t}({t} {a})",
    # A field starts at the low byte of one operand and is as long as that of the next: i512 has room for any.
    "bfe.u": "trunc i32 {b} to i8; zext i8 {0} to i512; trunc i32 {c} to i8; zext i8 {2} to i512; "
    "shl i512 -1, {3}; xor i512 {4}, -1; zext {t} {a} to i512; lshr i512 {6}, {1}; and i512 {7}, {5}; "
    "trunc i512 {8} to {t}",
    "bfe.s": "trunc i32 {b} to i8; zext i8 {0} to i512; trunc i32 {c} to i8; zext i8 {2} to i512; "
    "sext {t} {a} to i512; ashr i512 {4}, {1}; sub i512 512, {3}; shl i512 {5}, {6}; ashr i512 {7}, {6}; "
    "trunc i512 {8} to {t}; icmp eq i8 {2}, 0; select i1 {10}, {t} 0, {t} {9}",
    "bfi": "trunc i32 {c} to i8; zext i8 {0} to i512; trunc i32 {d} to i8; zext i8 {2} to i512; "
    "shl i512 -1, {3}; xor i512 {4}, -1; shl i512 {5}, {1}; trunc i512 {6} to {t}; zext {t} {a} to i512; "
    "shl i512 {8}, {1}; trunc i512 {9} to {t}; xor {t} {10}, {b}; and {t} {11}, {7}; xor {t} {12}, {b}",
    # Each nibble of c picks one of the eight bytes of b and a, or with its top bit that byte's sign.
    "prmt": _FUNNEL + "trunc i64 {4} to i16; call i32 @ptx.prmt(i64 {3}, i16 {5})",
}

_EXTREME = (
    "fcmp TEST {t} {a}, {b}; fcmp uno {t} {b}, {b}; or i1 {0}, {1}; select i1 {2}, {t} {a}, {t} {b}; "
    "bitcast {t} {a} to {i}; bitcast {t} {b} to {i}; SIGN {i} {4}, {5}; bitcast {i} {6} to {t}; "
    "fcmp oeq {t} {a}, {b}; select i1 {8}, {t} {7}, {t} {3}"
)
_LIBM = {"ex2": "exp2f", "lg2": "log2f", "sin": "sinf", "cos": "cosf", "tanh": "tanhf"}
FLOAT = {
    **{name: "f" + name + " {t} {a}, {b}" for name in ("add", "sub", "mul", "div")},
    **dict.fromkeys(("fma", "mad"), "call {t} @llvm.fma.{f}({t} {a}, {t} {b}, {t} {c})"),
    **{f"{name}.f32": "call float @" + function + "(float {a})" for name, function in _LIBM.items()},
    **{f"setp.{test}": "fcmp o" + test + " {t} {a}, {b}" for test in ("eq", "ne", *_ORDERS)},
    **{f"setp.{test}u": "fcmp u" + test + " {t} {a}, {b}" for test in ("eq", "ne", *_ORDERS)},
    "setp.num": "fcmp ord {t} {a}, {b}",
    "setp.nan": "fcmp uno {t} {a}, {b}",
    "neg": "fneg {t} {a}",
    "abs": "call {t} @llvm.fabs.{f}({t} {a})",
    "copysign": "call {t} @llvm.copysign.{f}({t} {b}, {t} {a})",
    "min": _EXTREME.replace("TEST", "olt").replace("SIGN", "or"),
    "max": _EXTREME.replace("TEST", "ogt").replace("SIGN", "and"),
    "rcp": "fdiv {t} 1.0, {a}",
    "sqrt": "call {t} @llvm.sqrt.{f}({t} {a})",
    "rsqrt": "call {t} @llvm.sqrt.{f}({t} {a}); fdiv {t} 1.0, {0}",
}

# Address {b} in the tensor that starts at {a}.
INTO_TENSOR = "inttoptr i64 {a} to ptr; sub i64 {b}, {a}; getelementptr i8, ptr {0}, i64 {1}"
# Thread {d} over {c}, given that it is in run {a} and that {b} runs share a quotient.
IN_RUN = {
    "div": "udiv {t} {a}, {b}",
    "rem": "udiv {t} {a}, {b}; mul nuw nsw {t} {0}, {c}; sub nuw nsw {t} {d}, {1}",
}

# What the modifiers .ftz and .sat do to a float.
FLUSH = (
    "call float @llvm.fabs.f32(float {a}); fcmp olt float {0}, 0x3810000000000000; "
    "call float @llvm.copysign.f32(float 0.0, float {a}); select i1 {1}, float {2}, float {a}"
)
SATURATE = (
    "fcmp ogt {t} {a}, 0.0; select i1 {0}, {t} {a}, {t} 0.0; "
    "fcmp olt {t} {1}, 1.0; select i1 {2}, {t} {1}, {t} 1.0"
)
TO_WHOLE = {"rni": "roundeven", "rzi": "trunc", "rmi": "floor", "rpi": "ceil"}

# Rounding up, down or toward zero, as expf and roundf do: round to nearest, find the sign of the error
# {b} in doubles, and step to the neighbouring float if the result {a} lies on the wrong side.
SUM_ERROR = (  # Knuth's two-sum
    "fadd double {a}, {b}; fsub double {0}, {a}; fsub double {0}, {1}; fsub double {a}, {2}; "
    "fsub double {b}, {1}; fadd double {3}, {4}"
)
_STEP = (
    "bitcast {t} {a} to {i}; icmp slt {i} {0}, 0; fcmp olt double {b}, 0.0; fcmp ogt double {b}, 0.0; "
    "select i1 {1}, i1 {3}, i1 {2}; select i1 {4}, {i} -1, {i} 1; add {i} {0}, {5}; "
    "select i1 WRONG, {i} {6}, {i} {0}; bitcast {i} {7} to {t}"
)
DIRECTED = {
    mode: _STEP.replace("WRONG", wrong) for mode, wrong in (("rm", "{2}"), ("rp", "{3}"), ("rz", "{4}"))
}

# The host traps on a zero divisor, and on the lowest integer over -1. A GPU traps on neither.
_DIVIDE = """
define internal {t} @ptx.{s}div.{t}({t} %a, {t} %b) alwaysinline {{
  %shifted = add {t} %b, {signed}
  %rare = icmp ule {t} %shifted, {signed}
  br i1 %rare, label %multiply, label %divide, !prof !{{!"branch_weights", i32 1, i32 100000}}
multiply:
  %product = mul {t} %a, %b
  ret {t} %product
divide:
  %quotient = {s}div {t} %a, %b
  ret {t} %quotient
}}"""
HELPERS = {
    **{
        f"ptx.{s}div.{t}": _DIVIDE.format(t=t, s=s, signed=int(s == "s"))
        for s in "su"
        for t in ("i16", "i32", "i64")
    },
    "ptx.prmt": """
define internal i32 @ptx.prmt(i64 %bytes, i16 %selector) alwaysinline {
  %all = bitcast i64 %bytes to <8 x i8>
  %signs = ashr <8 x i8> %all, <i8 7, i8 7, i8 7, i8 7, i8 7, i8 7, i8 7, i8 7>
  %low = bitcast <8 x i8> %signs to i64
  %wide = zext i64 %low to i128
  %high = shl i128 %wide, 64
  %plain = zext i64 %bytes to i128
  %table = or i128 %high, %plain
  br label %next
next:
  %place = phi i16 [0, %0], [%following, %next]
  %built = phi i32 [0, %0], [%result, %next]
  %moved = lshr i16 %selector, %place
  %nibble = and i16 %moved, 15
  %index = zext i16 %nibble to i128
  %bit = shl i128 %index, 3
  %picked = lshr i128 %table, %bit
  %byte = trunc i128 %picked to i32
  %result = call i32 @llvm.fshr.i32(i32 %byte, i32 %built, i32 8)
  %following = add i16 %place, 4
  %done = icmp eq i16 %following, 16
  br i1 %done, label %end, label %next
end:
  ret i32 %result
}""",
}
