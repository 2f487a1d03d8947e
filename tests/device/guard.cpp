// Autograd uses the device's guard while it unwinds from an error, which one written in Python does
// not survive. torch ships this one for its own C++ tests.
#include <c10/core/impl/FakeGuardImpl.h>

C10_REGISTER_GUARD_IMPL(PrivateUse1, c10::impl::FakeGuardImpl<c10::DeviceType::PrivateUse1>)
