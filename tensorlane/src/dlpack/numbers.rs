//! Element types and devices, as DLPack numbers them.

use super::abi::{self, DLDataType, DLDevice};
use crate::{
    DType::{self, *},
    DeviceId, Error, Result,
};

/// Each type's code and bits in DLPack. Those that take more room than that are padded.
const DLPACK: &[(DType, u8, u8)] = &[
    (F32, 2, 32),
    (BF16, 4, 16),
    (F16, 2, 16),
    (F64, 2, 64),
    (I8, 0, 8),
    (I16, 0, 16),
    (I32, 0, 32),
    (I64, 0, 64),
    (U8, 1, 8),
    (U16, 1, 16),
    (U32, 1, 32),
    (U64, 1, 64),
    (C64, 5, 64),
    (C128, 5, 128),
    (Bool, 6, 8),
    (F8E3M4, 7, 8),
    (F8E4M3, 8, 8),
    (F8E4M3B11Fnuz, 9, 8),
    (F8E4M3Fn, 10, 8),
    (F8E4M3Fnuz, 11, 8),
    (F8E5M2, 12, 8),
    (F8E5M2Fnuz, 13, 8),
    (F8E8M0Fnu, 14, 8),
    (PackedF6E2M3, 15, 6),
    (PackedF6E3M2, 16, 6),
    (PackedF4E2M1, 17, 4),
    (F4E2M1Fn, 17, 4),
    (I4, 0, 4),
    (U4, 1, 4),
    (I2, 0, 2),
    (U2, 1, 2),
];

pub(super) fn dtype_of(
    DLDataType { code, bits, lanes }: DLDataType,
    padded: bool,
) -> Option<DType> {
    let room = if padded { bits.max(8) } else { bits };
    let fits = |it: &&(DType, u8, u8)| (it.1, it.2, it.0.bits()) == (code, bits, Some(room.into()));
    let &(dtype, ..) = DLPACK.iter().find(fits)?;
    (lanes == 1 || (dtype, lanes) == (PackedF4E2M1, 2)).then_some(dtype)
}

/// With whether its elements are padded.
pub(super) fn dl_dtype(dtype: DType) -> Option<(DLDataType, bool)> {
    let &(_, code, bits) = DLPACK.iter().find(|it| it.0 == dtype)?;
    Some((DLDataType { code, bits, lanes: 1 }, dtype.bits() != Some(bits.into())))
}

pub(super) fn device_of(DLDevice { device_type, device_id }: DLDevice) -> Result<DeviceId> {
    match (device_type, u32::try_from(device_id)) {
        (abi::CPU | abi::CUDA_HOST | abi::ROCM_HOST, _) => Ok(DeviceId::CPU),
        #[cfg(feature = "cuda")]
        (abi::CUDA | abi::CUDA_MANAGED, Ok(ordinal)) => Ok(crate::Cuda::device(ordinal)),
        #[cfg(not(feature = "cuda"))]
        (abi::CUDA | abi::CUDA_MANAGED, Ok(_)) => {
            let error = Error::invalid("the tensor is on a CUDA device");
            Err(error.with_remedy("build tensorlane with the feature `cuda`"))
        }
        _ => Err(Error::invalid(format!(
            "DLPack's device type {device_type} (device {device_id}) is not supported"
        ))),
    }
}

impl TryFrom<&DeviceId> for DLDevice {
    type Error = Error;

    fn try_from(device: &DeviceId) -> Result<Self> {
        let (device_type, device_id) = match i32::try_from(device.ordinal()) {
            _ if device.is_host() => (abi::CPU, 0),
            #[cfg(feature = "cuda")]
            Ok(ordinal) if *device.device_type() == crate::Cuda::TYPE => (abi::CUDA, ordinal),
            _ => return Err(Error::invalid(format!("DLPack has no number for {device}"))),
        };
        Ok(Self { device_type, device_id })
    }
}
