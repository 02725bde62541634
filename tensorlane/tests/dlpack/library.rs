//! Another library that speaks DLPack.

use std::{
    ptr::{self, NonNull},
    sync::mpsc::{self, Receiver},
};

use tensorlane::dlpack::{
    Dlpack, Managed,
    abi::{
        DLDataType, DLDevice, DLManagedTensor, DLManagedTensorVersioned, DLPackVersion, DLTensor,
    },
};

/// A view of the numbers `0..count`, as `int32` on the CPU unless a test says otherwise. A test
/// keeps it within them, or makes it such that nobody could accept it.
pub struct Array {
    pub count: usize,
    pub shape: Option<Vec<i64>>,
    pub ndim: i32,
    pub strides: Option<Vec<i64>>,
    pub byte_offset: u64,
    pub dtype: (u8, u8, u16),
    pub device: (i32, i32),
    pub flags: u64,
    pub major: u32,
    /// What its deleter waits for.
    pub gate: Option<Receiver<()>>,
}

/// What the library knows of an array that it has handed out.
pub struct Produced {
    pub data: *mut u8,
    /// Each call of the deleter sends the numbers as they are then.
    pub deleted: Receiver<Vec<i32>>,
}

struct Context {
    array: Array,
    numbers: Vec<i32>,
    deleted: mpsc::Sender<Vec<i32>>,
}

/// # Safety
/// `context` must be from `Array::describe`, and not be used again.
unsafe fn delete(context: *mut Context) {
    // SAFETY: the caller's promise.
    let Context { array, numbers, deleted } = *unsafe { Box::from_raw(context) };
    array.gate.inspect(|gate| _ = gate.recv());
    let _ = deleted.send(numbers);
}

impl Array {
    pub fn new(count: usize, shape: &[i64]) -> Self {
        Self {
            count,
            shape: Some(shape.to_vec()),
            ndim: shape.len() as i32,
            strides: None,
            byte_offset: 0,
            dtype: (0, 32, 1),
            device: (1, 0),
            flags: 0,
            major: 1,
            gate: None,
        }
    }

    fn describe(self) -> (DLTensor, *mut Context, Produced) {
        let ((sender, deleted), numbers) = (mpsc::channel(), (0..self.count as i32).collect());
        let context = Box::leak(Box::new(Context { array: self, numbers, deleted: sender }));
        let Context { array, numbers, .. } = context;
        let list = |it: &mut Option<Vec<i64>>| it.as_mut().map_or(ptr::null_mut(), Vec::as_mut_ptr);
        let data =
            if numbers.is_empty() { ptr::null_mut() } else { numbers.as_mut_ptr().cast::<u8>() };
        let tensor = DLTensor {
            data: data.cast(),
            device: DLDevice { device_type: array.device.0, device_id: array.device.1 },
            ndim: array.ndim,
            dtype: DLDataType { code: array.dtype.0, bits: array.dtype.1, lanes: array.dtype.2 },
            shape: list(&mut array.shape),
            strides: list(&mut array.strides),
            byte_offset: array.byte_offset,
        };
        (tensor, context, Produced { data, deleted })
    }

    pub fn versioned(self) -> (Dlpack, Produced) {
        unsafe extern "C" fn deleter(managed: *mut DLManagedTensorVersioned) {
            // SAFETY: both were boxed for this call.
            unsafe { delete(Box::from_raw(managed).manager_ctx.cast()) }
        }
        let (version, flags) = (DLPackVersion { major: self.major, minor: 3 }, self.flags);
        let (dl_tensor, context, produced) = self.describe();
        let (manager_ctx, deleter) = (context.cast(), Some(deleter as _));
        let managed = DLManagedTensorVersioned { version, manager_ctx, deleter, flags, dl_tensor };
        // SAFETY: the context keeps all that it points to, and nothing else touches that.
        (unsafe { Dlpack::from_raw(Box::leak(Box::new(managed)).into()) }, produced)
    }

    pub fn legacy(self) -> (Dlpack<DLManagedTensor>, Produced) {
        unsafe extern "C" fn deleter(managed: *mut DLManagedTensor) {
            // SAFETY: both were boxed for this call.
            unsafe { delete(Box::from_raw(managed).manager_ctx.cast()) }
        }
        let (dl_tensor, context, produced) = self.describe();
        let managed =
            DLManagedTensor { dl_tensor, manager_ctx: context.cast(), deleter: Some(deleter) };
        // SAFETY: as in `versioned`.
        (unsafe { Dlpack::from_raw(Box::leak(Box::new(managed)).into()) }, produced)
    }

    /// One that the library keeps for ever.
    pub fn without_deleter(self) -> Dlpack<DLManagedTensor> {
        let managed = DLManagedTensor {
            dl_tensor: self.describe().0,
            manager_ctx: ptr::null_mut(),
            deleter: None,
        };
        // SAFETY: as in `versioned`.
        unsafe { Dlpack::from_raw(Box::leak(Box::new(managed)).into()) }
    }
}

/// The shape and the strides of an export.
pub fn layout<M: Managed>(managed: &Dlpack<M>) -> [Vec<i64>; 2] {
    let tensor = managed.dl_tensor().unwrap();
    // SAFETY: an export has both lists.
    [tensor.shape, tensor.strides]
        .map(|list| unsafe { std::slice::from_raw_parts(list, tensor.ndim as usize).to_vec() })
}

/// Reads an exported matrix of `int32` as C would, and calls its deleter.
pub fn consume(managed: Dlpack) -> Vec<i32> {
    let ([shape, strides], managed) = (layout(&managed), managed.into_raw().as_ptr());
    let offsets =
        (0..shape[0] * shape[1]).map(|at| at / shape[1] * strides[0] + at % shape[1] * strides[1]);
    // SAFETY: it is ours until its deleter is called, and these are its elements.
    unsafe {
        assert_eq!((*managed).version.major, 1);
        let tensor = &(*managed).dl_tensor;
        let first = tensor.data.byte_add(tensor.byte_offset as usize).cast::<i32>();
        let elements = offsets.map(|offset| *first.offset(offset as isize)).collect();
        (*managed).deleter.unwrap()(managed);
        elements
    }
}

/// Takes a managed tensor, and hands the same one back.
pub fn pass_through<M: Managed>(managed: Dlpack<M>) -> Dlpack<M> {
    let raw: NonNull<M> = managed.into_raw();
    // SAFETY: it is from `into_raw`.
    unsafe { Dlpack::from_raw(raw) }
}

/// Takes an exported matrix, and hands the same one back with its description changed to the
/// transpose of all rows but the first.
pub fn edit_in_place(managed: Dlpack) -> Dlpack {
    let raw = managed.into_raw();
    // SAFETY: it is ours, has two axes, and then describes some of the elements that it did.
    unsafe {
        let tensor = &mut (*raw.as_ptr()).dl_tensor;
        *tensor.shape -= 1;
        tensor.byte_offset += 4 * *tensor.strides as u64;
        [tensor.shape, tensor.strides].into_iter().for_each(|list| list.swap(list.add(1)));
        Dlpack::from_raw(raw)
    }
}

/// A tensor on a device that nothing here can reach.
pub fn on_device(device: &str) -> tensorlane::Tensor {
    let device = device.parse().unwrap();
    // SAFETY: it is not on the host, and so is never read.
    let buffer = unsafe { tensorlane::Buffer::from_raw(ptr::dangling_mut(), 4, device, true, ()) };
    tensorlane::Tensor::from_buffer(buffer, tensorlane::DType::I32, &[1]).unwrap()
}
