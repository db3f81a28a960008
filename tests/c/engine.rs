//! An engine in Rust, without crates: it decodes on its own threads, and reuses its prompt.

use std::ffi::{c_void, CStr};
use std::mem::size_of;
use std::os::raw::c_char;
use std::ptr::{null, null_mut};
use std::sync::atomic::{AtomicUsize, Ordering};

type Handle = *mut c_void;
type Task = extern "C" fn(work: Handle, share: i32);
type Run = extern "C" fn(context: Handle, shares: i32, task: Task, work: Handle);

// In each struct, `defaults` stands for the fields that this engine leaves at zero.
#[repr(C)]
struct Tensor {
    struct_size: u32,
    element: i32,
    data: *const f32,
    shape: [i64; 3],
    defaults: [i64; 5],
}

#[repr(C)]
struct Layer {
    struct_size: u32,
    kind: i32,
    format: *const c_char,
    heads: i64,
    key_dim: i64,
    defaults: [i64; 6],
}

#[repr(C)]
struct Budget {
    struct_size: u32,
    no_huge_pages: i32,
    bytes: i64,
    defaults: [i64; 1],
}

#[repr(C)]
struct Prompt {
    struct_size: u32,
    reserved: u32,
    ids: *const i32,
    id_count: i64,
    defaults: [i64; 3],
}

#[repr(C)]
struct Request {
    struct_size: u32,
    reserved: u32,
    sequence: i64,
    queries: i64,
    defaults: [i64; 4],
}

extern "C" {
    fn kvattn_status_code(status: Handle) -> i32;
    fn kvattn_status_message(status: Handle) -> *const c_char;
    fn kvattn_status_free(status: Handle);
    fn kvattn_threads_wrap(count: i32, run: Run, context: Handle, threads: &mut Handle) -> Handle;
    fn kvattn_threads_free(threads: Handle);
    fn kvattn_cache_new(layers: &Layer, count: i64, budget: &Budget, cache: &mut Handle) -> Handle;
    fn kvattn_cache_free(cache: Handle);
    fn kvattn_sequence_create(cache: Handle, id: i64, prompt: &Prompt, reused: &mut i64) -> Handle;
    fn kvattn_sequence_release(cache: Handle, id: i64) -> Handle;
    fn kvattn_step_begin(
        cache: Handle,
        requests: &Request,
        request_count: i64,
        ids: *const i32,
        id_count: i64,
        step: &mut Handle,
    ) -> Handle;
    fn kvattn_step_attend(
        step: Handle,
        layer: i64,
        keys: &Tensor,
        values: &Tensor,
        queries: &Tensor,
        outputs: &Tensor,
        options: *const c_void,
        threads: Handle,
    ) -> Handle;
    fn kvattn_step_commit(step: Handle) -> Handle;
    fn kvattn_step_free(step: Handle);
}

type Outcome<T> = Result<T, (i32, String)>;

unsafe fn outcome(status: Handle) -> Outcome<()> {
    if status.is_null() {
        return Ok(());
    }
    let message = CStr::from_ptr(kvattn_status_message(status)).to_string_lossy().into_owned();
    let code = kvattn_status_code(status);
    kvattn_status_free(status);
    Err((code, message))
}

const HEADS: usize = 4;
const DIM: usize = 64;
static SHARES: AtomicUsize = AtomicUsize::new(0);

extern "C" fn run_on_threads(_context: Handle, shares: i32, task: Task, work: Handle) {
    let address = work as usize;
    SHARES.fetch_add(shares as usize, Ordering::Relaxed);
    std::thread::scope(|scope| {
        for share in 0..shares {
            scope.spawn(move || task(address as Handle, share));
        }
    });
}

fn rows(data: *const f32, tokens: usize) -> Tensor {
    let shape = [tokens as i64, HEADS as i64, DIM as i64];
    Tensor { struct_size: size_of::<Tensor>() as u32, element: 1, data, shape, defaults: [0; 5] }
}

unsafe fn new_cache(format: &[u8]) -> Outcome<Handle> {
    let layer = Layer {
        struct_size: size_of::<Layer>() as u32,
        kind: 0,
        format: format.as_ptr().cast(),
        heads: HEADS as i64,
        key_dim: DIM as i64,
        defaults: [0; 6],
    };
    let struct_size = size_of::<Budget>() as u32;
    let budget = Budget { struct_size, no_huge_pages: 0, bytes: 64 << 20, defaults: [0] };
    let mut cache = null_mut();
    outcome(kvattn_cache_new(&layer, 1, &budget, &mut cache)).map(|()| cache)
}

/// Keys are zero and each value is its token's id. So each output is the mean of the ids so far.
unsafe fn forward(cache: Handle, threads: Handle, ids: &[i32]) -> Outcome<()> {
    let (count, struct_size) = (ids.len() as i64, size_of::<Request>() as u32);
    let request =
        Request { struct_size, reserved: 0, sequence: 0, queries: count, defaults: [0; 4] };
    let values: Vec<f32> = ids.iter().flat_map(|&id| [id as f32; HEADS * DIM]).collect();
    let zeros = vec![0.0; values.len()];
    let mut out = zeros.clone();
    let [k, v, q, o] = [zeros.as_ptr(), values.as_ptr(), values.as_ptr(), out.as_mut_ptr()]
        .map(|data| rows(data, ids.len()));

    let mut step = null_mut();
    outcome(kvattn_step_begin(cache, &request, 1, ids.as_ptr(), count, &mut step))?;
    let result = outcome(kvattn_step_attend(step, 0, &k, &v, &q, &o, null(), threads))
        .and_then(|()| outcome(kvattn_step_commit(step)));
    kvattn_step_free(step);
    result?;
    for (&id, token) in ids.iter().zip(out.chunks(HEADS * DIM)) {
        assert!(token.iter().all(|x| (x - id as f32 / 2.0).abs() < 0.01), "{id}: {}", token[0]);
    }
    Ok(())
}

unsafe fn serve(
    cache: Handle,
    threads: Handle,
    ids: &[i32],
    prompt_length: usize,
) -> Outcome<usize> {
    let prompt = Prompt {
        struct_size: size_of::<Prompt>() as u32,
        reserved: 0,
        ids: ids.as_ptr(),
        id_count: prompt_length as i64,
        defaults: [0; 3],
    };
    let mut reused = 0;
    outcome(kvattn_sequence_create(cache, 0, &prompt, &mut reused))?;
    forward(cache, threads, &ids[reused as usize..prompt_length])?;
    for token in ids[prompt_length..].chunks(1) {
        forward(cache, threads, token)?;
    }
    outcome(kvattn_sequence_release(cache, 0)).map(|()| reused as usize)
}

fn main() -> Outcome<()> {
    let ids: Vec<i32> = (0..500).collect();
    unsafe {
        let (code, message) = new_cache(b"u7\0").unwrap_err();
        assert!(code == 1 && message.contains("u7"), "{message}");

        let cache = new_cache(b"f16\0")?;
        let mut threads = null_mut();
        outcome(kvattn_threads_wrap(3, run_on_threads, null_mut(), &mut threads))?;
        assert_eq!(serve(cache, threads, &ids[..320], 300)?, 0);
        assert_eq!(serve(cache, threads, &ids, 480)?, 320);
        assert!(SHARES.load(Ordering::Relaxed) > 0);
        kvattn_threads_free(threads);
        kvattn_cache_free(cache);
    }
    println!("passed");
    Ok(())
}
