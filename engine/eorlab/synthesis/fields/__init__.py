"""Operations on 3D fields that several stages use."""
